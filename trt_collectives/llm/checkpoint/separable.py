"""Whether an MLP may be split by its inner features. Some plans split one that takes a mean or a norm over them."""

import inspect
import re
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_MIXING = re.compile(r"mean|std|var|sum|norm|softmax|topk|sort|a?max$|a?min$|median|quantile")


def is_separable(block: torch.nn.Module, first: torch.nn.Linear, inner_features: int) -> bool:
    """Runs the block on tensors without data. ``first`` is a layer that takes its input."""
    parameters = inspect.signature(block.forward).parameters.values()
    if sum(x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD for x in parameters) != 1:
        return True
    mixing: list[str] = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            is_inner = args and isinstance(args[0], torch.Tensor) and args[0].shape[-1:] == (inner_features,)
            if is_inner and _MIXING.search(name := getattr(func, "__name__", "")):
                mixing.append(name)
            return func(*args, **kwargs or {})

    buffers = {name: buffer.to("meta") for name, buffer in block.named_buffers()}
    with Watching():
        torch.func.functional_call(block, buffers, first.weight.new_empty(1, 1, first.in_features))
    return not mixing
