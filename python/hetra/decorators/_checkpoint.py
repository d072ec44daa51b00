"""Activation checkpointing that also restores Hetra's state."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

from hetra._checks import require_callable, wrong_type
from hetra._core import Checkpoint, Tensor, default_generator
from hetra.decorators._tensors import device_name, hetra_device, is_compiling, is_torch_tensor

R = TypeVar("R")


def _replayable(fn: Callable[..., R], positional: int, keywords: list[str]) -> Callable[..., R]:
    """Takes a call's arguments flat. Each call after the first is in the state of the first."""
    kept: list[Checkpoint] = []
    # PyTorch gives the arguments anew for a recomputation, and may offload them meanwhile.
    pending: list[tuple[Any, ...]] = []

    def call(values: tuple[Any, ...]) -> R:
        return fn(*values[:positional], **dict(zip(keywords, values[positional:], strict=True)))

    def replay(*values: Any) -> Any:
        # Asked here, since PyTorch runs this eagerly after all if fn calls Hetra.
        if is_compiling():
            return call(values)
        pending.append(values)
        try:
            if kept:
                return kept[0].recompute()
            devices = {hetra_device(name) for value in values if (name := device_name(value))}
            result, first = Checkpoint.run(
                lambda *_tensors: call(pending[-1]),
                [value for value in values if isinstance(value, Tensor)],
                [default_generator(device) for device in devices if device is not None],
            )
            kept.append(first)
            return result
        finally:
            pending.pop()

    return replay


def _has_torch_tensor(value: object) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return any(_has_torch_tensor(item) for item in value)
    return is_torch_tensor(value)


@overload
def checkpoint(fn: Callable[..., R], *, use_reentrant: bool = False) -> Callable[..., R]: ...
@overload
def checkpoint(
    fn: None = None, *, use_reentrant: bool = False
) -> Callable[[Callable[..., R]], Callable[..., R]]: ...
def checkpoint(
    fn: Callable[..., Any] | None = None, *, use_reentrant: bool = False
) -> Callable[..., Any]:
    """With PyTorch's tensors, recomputes the activations in the backward pass; else just calls.

    It is PyTorch's checkpoint, with Hetra's random and autocast state restored too.
    `use_reentrant` may also be given to a call, and does not reach the function.
    """
    if not isinstance(use_reentrant, bool):
        raise wrong_type("use_reentrant", "True or False", use_reentrant)
    if fn is None:
        return functools.partial(checkpoint, use_reentrant=use_reentrant)
    require_callable(fn)

    @functools.wraps(fn)
    def wrapper(*args: Any, use_reentrant: bool | None = use_reentrant, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        if not _has_torch_tensor(values):
            return fn(*args, **kwargs)
        from torch.utils.checkpoint import checkpoint as recompute_later

        replay = _replayable(fn, len(args), list(kwargs))
        return recompute_later(replay, *values, use_reentrant=bool(use_reentrant))

    return wrapper
