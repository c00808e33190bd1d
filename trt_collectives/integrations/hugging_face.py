"""What stands in the way of tracing a Hugging Face model as it was loaded."""

import contextlib
import re
import types
from collections.abc import Iterator

import torch

from trt_collectives.errors import CaptureError
from trt_collectives.integrations.patching import temporarily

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


@contextlib.contextmanager
def without_hub_kernels(model: torch.nn.Module) -> Iterator[None]:
    """On a GPU, ``from_pretrained`` puts opaque kernels in place of norms, activations and the rotary step.

    ``reset_kernels`` would do, but only a new download could undo it.
    """
    layers = [each for module in model.modules() for each in (module, *getattr(module, "_kernel_funcs", {}).values())]
    with contextlib.ExitStack() as stack:
        for layer in layers:
            if hasattr(type(layer), "kernel_layer_name") and "forward" in vars(layer):
                # With one of accelerate's hooks, forward is the hook's, and calls this.
                name = "_old_forward" if hasattr(layer, "_hf_hook") else "forward"
                stack.enter_context(temporarily(layer, name, types.MethodType(type(layer).forward, layer)))
        yield
