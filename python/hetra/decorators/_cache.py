"""A cache that goes by which objects a function was given, as long as they are unchanged."""

import functools
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

from hetra import decorators
from hetra._checks import require_callable
from hetra.decorators._fingerprint import of_modes, of_value
from hetra.decorators._tensors import is_compiling

P = ParamSpec("P")
R = TypeVar("R")


class _Entry(NamedTuple):
    key: object
    arguments: list[object]  # kept, so that no other object can have their ids
    arguments_fingerprint: object
    result: object
    result_fingerprint: object


def tensor_cache(fn: Callable[P, R]) -> Callable[P, R]:
    """Keeps the last few results, oldest out first, by the identity of the arguments.

    A result is used only while it, the arguments and the grad, inference and autocast modes are
    unchanged. If a change to one of them could go unnoticed, the function is called each time.
    """
    require_callable(fn)
    # Replaced whole and never changed, so threads need no lock, which a fork could leave held.
    # Two that miss at once may lose an entry, which costs only another miss.
    entries: tuple[_Entry, ...] = ()

    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        nonlocal entries
        size = decorators.HETRA_TENSOR_CACHE_SIZE
        if is_compiling() or decorators.HETRA_DISABLE_TENSOR_CACHE or size <= 0:
            return fn(*args, **kwargs)
        names = sorted(kwargs)
        arguments = [*args, *(kwargs[name] for name in names)]
        if (modes := of_modes()) is None or (before := of_value(arguments)) is None:
            return fn(*args, **kwargs)
        key = [id(argument) for argument in arguments], names, modes
        for entry in entries:
            is_same_call = entry.key == key and entry.arguments_fingerprint == before
            if is_same_call and entry.result_fingerprint == of_value(entry.result):
                return entry.result  # type: ignore[return-value]
        result = fn(*args, **kwargs)
        others = [entry for entry in entries if entry.key != key]
        # A function that writes to its arguments must do so again.
        if of_value(arguments) == before and (fingerprint := of_value(result)) is not None:
            others.append(_Entry(key, arguments, before, result, fingerprint))
        entries = tuple(others[-size:])
        return result

    return wrapper
