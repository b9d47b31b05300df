"""Stored results, judged when they are read: divergence, expectations and the exit status."""
