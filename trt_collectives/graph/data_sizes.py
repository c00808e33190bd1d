"""Sizes that come from the values of tensors, as with ``counts.tolist()``, and so are in no engine's profile."""

from typing import Any

from torch import fx

from trt_collectives.graph.shapes import value_of
from trt_collectives.graph.sites import Site
from trt_collectives.integrations.torch.sizes import unbacked_symbols


def symbols_from_data(*arguments: Any) -> set[Any]:
    """The unbacked symbols in the arguments' traced sizes and integers."""
    return unbacked_symbols(fx.map_arg(arguments, value_of))


def is_routed(site: Site) -> bool:
    """Whether the site is an all-to-all whose splits come from the data."""
    return bool(symbols_from_data(*site.call.send_splits, *site.call.recv_splits))
