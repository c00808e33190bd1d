"""Rewrites that carry across an engine's boundary what Torch-TensorRT would drop."""
