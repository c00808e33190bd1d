"""Replaces attributes of other libraries for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def patched(owner: object, name: str, replacement: Any) -> Iterator[None]:
    """The attribute must exist: a patch that nothing calls would be a silent no-op."""
    original = vars(owner).get(name, getattr(owner, name))
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)
