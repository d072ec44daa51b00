"""What Python adds to the back end: finding it in a process group, and leaving at exit."""

import atexit
import sys
from typing import Any

import torch
import torch.distributed as dist

from hetra.comm import Group
from hetra.torch._extension import native


def _hetra_group(group: Any) -> Group:
    """The hetra.comm.Group under a process group whose CPU tensors Hetra serves."""
    cpu = torch.device("cpu")
    backend = group._get_backend(cpu) if cpu in group._device_types else None
    backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    if not isinstance(backend, native.Backend):
        raise AttributeError("this process group's back end for the CPU is not Hetra")
    found: Group = backend.hetra_group
    return found


class _ServedByHetra(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, dist.ProcessGroup) and hasattr(instance, "hetra_group")


class ProcessGroup(metaclass=_ServedByHetra):
    """For isinstance: any of PyTorch's process groups whose CPU tensors Hetra serves."""

    hetra_group: Group


class _Exit:
    """A normal exit finishes the calls in progress, and one by an exception abandons them.

    A script's own exit handlers may still use its groups, and those that it registered first run
    last. So the groups close only when atexit drops this object, after it has run them all.
    """

    def __call__(self) -> None:
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if error is None:
            try:
                native.finish_all()
            except BaseException as interruption:
                error = interruption
        if error is not None:
            native.abort_all(f"it is exiting on {error!a}")

    def __del__(self) -> None:
        self()
        native.close_all()


dist.ProcessGroup.hetra_group = property(_hetra_group)
atexit.register(_Exit())
