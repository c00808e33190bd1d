"""The opaque ops. Importing this package registers them in ``torch.ops.trt_collectives``."""

from trt_collectives.ops import cache, library, ordering

__all__ = ["cache", "library", "ordering"]
