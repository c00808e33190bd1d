"""Passes for the tensors that a model writes to."""
