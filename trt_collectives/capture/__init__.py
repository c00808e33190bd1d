"""Export of DTensor models, and of in-place and asynchronous torch.distributed calls."""
