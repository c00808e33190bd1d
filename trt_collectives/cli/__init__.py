"""The commands of ``python -m trt_collectives``."""
