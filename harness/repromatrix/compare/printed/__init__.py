"""Comparing printed text: its last state, its numbers, their pairing, their noise."""
