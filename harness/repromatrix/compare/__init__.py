"""Comparing a cell with its reference: arrays, printed text, and traces of torch modules."""
