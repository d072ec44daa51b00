"""The decorators of flash-linear-attention, for Hetra's and PyTorch's tensors alike."""

import os

from hetra.decorators._cache import tensor_cache
from hetra.decorators._checkpoint import checkpoint
from hetra.decorators._guard import contiguous, input_guard
from hetra.decorators._versions import Action, deprecate_kwarg, require_version

__all__ = [
    "Action",
    "checkpoint",
    "contiguous",
    "deprecate_kwarg",
    "input_guard",
    "require_version",
    "tensor_cache",
]


def _cache_size() -> int:
    text = os.environ.get("HETRA_TENSOR_CACHE_SIZE", "").strip() or "4"
    if not text.isdecimal():
        raise ValueError(f"HETRA_TENSOR_CACHE_SIZE is {text!r}; it must be 0 or more")
    return int(text)


def _is_on(name: str) -> bool:
    text = os.environ.get(name, "").strip()
    if text.lower() in ("1", "true", "yes", "on", "t", "y"):
        return True
    if text.lower() in ("0", "false", "no", "off", "f", "n", ""):
        return False
    raise ValueError(f"{name} is {text!r}; it must be 1, true, yes or on, or 0, false, no or off")


# Both are read at each call, so they may be set at run time.
HETRA_TENSOR_CACHE_SIZE = _cache_size()
HETRA_DISABLE_TENSOR_CACHE = _is_on("HETRA_DISABLE_TENSOR_CACHE")
