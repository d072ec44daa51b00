"""Groups: ranks, processes or threads, that make collective calls together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, Self, TypedDict, Unpack

from hetra import _core
from hetra._checks import is_normal_exit, wrong_type
from hetra._errors import Error, NoTransportError
from hetra.comm import _torch


class GroupOptions(TypedDict, total=False):
    """The keywords of every way to create a group. None is each one's default."""

    name: str | None
    timeout: float | None
    spin: float | None
    numa_node: int | None
    host: str | None


class Communicator(Protocol):
    """As much of an mpi4py communicator as is needed within one host."""

    def Get_rank(self) -> int: ...

    def Get_size(self) -> int: ...

    def allgather(self, data: Any, /) -> Sequence[Any]: ...


class GroupId(bytes):
    """Names a rendezvous address on this host. Pass it to the members by any means; it pickles."""

    __module__ = "hetra.comm"
    __slots__ = ()

    @classmethod
    def create(cls) -> Self:
        """A new id that nothing else has."""
        return cls(_core.group_id())

    @classmethod
    def from_name(cls, name: str) -> Self:
        """The id that every process of this user on this host gets for the name."""
        if not isinstance(name, str):
            raise wrong_type("name", "a string", name)
        return cls(_core.group_id(name))


class Group(_core.Group):
    """Ranks that make collective calls together. `Group()` has those of the job's launcher.

    Creating one blocks until all of its members have joined. `with` closes it, and first aborts it
    if the block raised, so that the other ranks are told why.
    """

    __module__ = "hetra.comm"
    __slots__ = ("__weakref__",)

    def __new__(cls, **options: Unpack[GroupOptions]) -> Self:
        return cls.from_launcher(**options)

    @classmethod
    def from_communicator(cls, communicator: Communicator, **options: Unpack[GroupOptions]) -> Self:
        """The ranks of an mpi4py communicator, or of anything like one. All of them call."""
        if not all(hasattr(communicator, name) for name in ("Get_rank", "Get_size", "allgather")):
            raise TypeError(
                "communicator must have Get_rank, Get_size and allgather, as mpi4py's do; "
                f"{type(communicator).__name__} does not"
            )
        rank, size = communicator.Get_rank(), communicator.Get_size()
        try:
            return cls.from_all_gather(communicator.allgather, rank, size, **options)
        except NoTransportError:  # on every rank
            if not hasattr(communicator, "py2f"):
                raise
        return cls._from_mpi_handle(communicator.py2f(), **options)

    @classmethod
    def from_torch(cls, group: Any = None, **options: Unpack[GroupOptions]) -> Self:
        """The ranks of a PyTorch process group of any back end, or of the default one.

        All of them call. Between hosts the new group has gloo connections of its own.
        """
        group = _torch.choose_group(group)
        rank, size = group.rank(), group.size()
        if isinstance(parent := getattr(group, "hetra_group", None), cls):
            return parent.subgroup(range(size), **options)
        return cls._from_store(_torch.Store(group.get_group_store()), rank, size, **options)

    def status(self) -> Error | None:
        """None, or why no further call can succeed. Does not wait."""
        try:
            self.check()
        except Error as error:
            return error
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._finish_block(error)
            if not is_normal_exit(error):
                self.abort(ascii(error))
        except BaseException as failure:
            self.abort(ascii(failure))
            raise
        finally:
            self.close()

    def _finish_block(self, error: BaseException | None) -> None:
        """Waits for the queued calls, if a `with` block that uses the group is ending normally."""
        if is_normal_exit(error) and not self.closed:
            self.synchronize()

    def __repr__(self) -> str:
        state = ", closed" if self.closed else ""
        return f"<hetra.comm.Group: rank {self.rank} of {self.size}{state}>"

    def __reduce__(self) -> str:
        raise TypeError("a group cannot be copied or pickled; pass a GroupId and create one")
