"""The opaque ops. Importing this package registers them in ``torch.ops.trt_collectives``."""

from trt_collectives.ops import attention, cache, input_checks, library, ordering, routing

__all__ = ["attention", "cache", "input_checks", "library", "ordering", "routing"]
