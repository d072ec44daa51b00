"""Cliques: all the ranks of a group in one process, made and driven by one thread."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

from hetra import _core
from hetra._checks import wrong_type
from hetra.comm._group import Group, GroupOptions
from hetra.comm._workspace import Workspace, read_backend

if TYPE_CHECKING:
    from hetra._core import Stream, _Operator


class Clique(_core.Clique):
    """A group with rank i on devices[i], which need not differ, and a workspace for each rank.

    A call makes every rank's part, or none. An argument that is a list or a tuple has an item for
    each rank, and any other goes to all of them. `with` closes it.
    """

    __module__ = "hetra.comm"

    groups: tuple[Group, ...]
    workspaces: tuple[Workspace, ...]

    def __new__(
        cls,
        devices: Sequence[Any],
        max_token_num: int | None = None,
        hidden_dim: int | None = None,
        dtype: Any = None,
        backend: str = "auto",
        **options: Unpack[GroupOptions],
    ) -> Self:
        if not isinstance(devices, list | tuple | range):
            raise wrong_type("devices", "a list", devices)
        sizes = max_token_num, hidden_dim, dtype
        self = cls._create(tuple(devices), *sizes, read_backend(backend), **options)
        members = [self._member(rank, Group, Workspace) for rank in range(len(devices))]
        self.groups, self.workspaces = zip(*members, strict=True)
        for group, workspace in members:  # they are the clique's, and go with it unannounced
            workspace._introduce(group)
        return self

    def all_reduce(
        self,
        input: Sequence[Any],
        output: Sequence[Any] | None = None,
        op: _Operator = "sum",
        *,
        stream: Stream | Sequence[Stream | None] | None = None,
    ) -> list[Any]:
        """Group.all_reduce on every rank."""
        calls = self._deal(input=input, output=input if output is None else output, stream=stream)
        return self._call(
            tuple(tuple(call.values()) for call in calls), "sum" if op is None else op
        )

    def allreduce_fusion(self, input: Any, pattern: int, **keywords: Any) -> list[Any]:
        """hetra.comm.allreduce_fusion on every rank."""
        return self._call(self._deal(input=input, workspace=None, pattern=pattern, **keywords))

    def close(self) -> None:
        """Does not wait, and calls already queued still run. May be repeated."""
        self._close()  # first, so that another thread's call does not find it open with no ranks
        for workspace in self.workspaces:
            workspace.destroy()
        self.groups = self.workspaces = ()

    def _deal(self, **arguments: Any) -> tuple[dict[str, Any], ...]:
        size = len(self.groups)
        lists = {
            name: value for name, value in arguments.items() if isinstance(value, list | tuple)
        }
        for name, items in lists.items():
            if size and len(items) != size:
                raise ValueError(f"{name} has {len(items)} items, for {size} ranks")
        return tuple(
            arguments | {name: items[rank] for name, items in lists.items()} for rank in range(size)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            for group in self.groups:
                group._finish_block(error)
        finally:
            self.close()

    def __reduce__(self) -> str:
        raise TypeError("a clique cannot be copied or pickled")
