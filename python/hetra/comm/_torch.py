"""Bootstrapping a group through the store of a PyTorch process group.

That needs nothing of the group's own back end, so it is the same for gloo and NCCL.
"""

import sys
from typing import Any

from hetra._checks import wrong_type
from hetra._errors import InvalidStateError
from hetra.comm._transport import Transport


def default_group() -> Any:
    """The default process group, or None. Does not import PyTorch."""
    distributed: Any = sys.modules.get("torch.distributed")
    is_ready = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed.group.WORLD if is_ready else None


def choose_group(group: Any) -> Any:
    """The process group that is given, or for None the default one."""
    if group is None and (group := default_group()) is None:
        raise InvalidStateError("torch.distributed has no default group: initialise it first")
    if not isinstance(group, getattr(sys.modules.get("torch.distributed"), "ProcessGroup", ())):
        raise wrong_type("group", "a process group that has this rank", group)
    return group


class Store:
    """One of PyTorch's stores, as hetra_group_create_with_store uses it."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        return bytes(self._store.get(key)) if self._store.check([key]) else b""

    def connect(self, session: str, rank: int, size: int) -> Transport:
        from hetra.comm._gloo import GlooTransport

        return GlooTransport(self._store, session, rank, size)
