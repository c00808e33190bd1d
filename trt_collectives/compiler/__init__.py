"""Drives Torch-TensorRT. Only the wrappers of its entry points import it, so the rest loads without it."""
