"""Says what to do about a Hugging Face model that returns its cache, which torch cannot export."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from trt_collectives.errors import CaptureError

_UNKNOWN_OUTPUT = re.compile(r"Found <class 'transformers\.[\w.]*\.(\w*Cache)'> in output")


@contextlib.contextmanager
def explaining_returned_caches() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if (found := _UNKNOWN_OUTPUT.search(str(error))) is None:
            raise
        raise CaptureError(
            f"the model returns a {found[1]}, but an engine returns only tensors. To generate text, use "
            "trt_collectives.compile_causal_lm(model, max_batch=..., max_length=...). For one forward pass, set "
            "model.config.use_cache = False"
        ) from error
