"""Outputs for a library of immutable arrays, such as JAX. Hetra first writes one of its own."""

from typing import Any

from hetra._core import Tensor, from_dlpack

_known: dict[type, bool] = {}


def is_immutable(array: Any) -> bool:
    """Whether the arrays that its library allocates cannot be written."""
    kind = type(array)
    if kind not in _known:
        if not hasattr(array, "__array_namespace__"):
            return False
        library = array.__array_namespace__()
        try:
            _known[kind] = from_dlpack(library.empty((1,), dtype=library.float32)).read_only
        except TypeError:  # within jax.jit, a new array has no memory at all
            return True
    return _known[kind]


def hand_over(output: Tensor, like: Any) -> Any:
    """The written output as an array of the library of `like`, if that must and can take it."""
    if not is_immutable(like) or not output.is_contiguous():
        return output
    library = like.__array_namespace__()
    if not hasattr(library, output.dtype):
        return output
    array = library.from_dlpack(output)
    # By default JAX narrows 64-bit elements.
    return array if array.dtype == getattr(library, output.dtype) else output
