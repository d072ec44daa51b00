"""Workspaces for the fused all-reduce, with FlashInfer's names and argument orders."""

import abc
import enum
import itertools
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

from hetra import _core
from hetra._checks import to_integer
from hetra.comm._group import Communicator, Group
from hetra.comm._torch import default_group
from hetra.comm.mnnvl import TorchDistBackend

_AUTOMATIC = ("auto", "trtllm", "mnnvl")
_BACKENDS = ("shm", "staged", "cuda-ipc", "nccl")

# A compiled graph can hold a name, and not an object.
by_name: "weakref.WeakValueDictionary[str, Workspace]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class AllReduceFusionPattern(enum.IntEnum):
    """What follows the sum. Those with `Out` write norm_out beside the quantised rows."""

    __module__ = "hetra.comm"

    kAllReduce = 0
    kARResidualRMSNorm = 1
    kARResidualRMSNormFP8Quant = 2
    kARResidualRMSNormFP4Quant = 3
    kARResidualRMSNormOutFP8Quant = 4
    kARResidualRMSNormOutFP4Quant = 5
    kMoEReductionARResidualRMSNorm = 6
    kMoEFinalizeARResidualRMSNorm = 7
    kARResidualRMSNormPerTokenGroupFP8PackedQuant = 8
    kARResidualRMSNormOutPerTokenGroupFP8PackedQuant = 9
    kARResidualRMSNormDynamicFP8Quant = 10
    kARResidualRMSNormOutDynamicFP8Quant = 11


class QuantizationSFLayout(enum.IntEnum):
    """Where NVFP4's scales lie. SWIZZLED_8x4 is refused: nothing defines it."""

    __module__ = "hetra.comm"

    SWIZZLED_128x4 = 0
    SWIZZLED_8x4 = 1
    LINEAR = 2


class AllReduceFusionWorkspace(abc.ABC):
    """What a fused all-reduce needs from its ranks, prepared once."""

    _destroyed = True  # until __init__ has run

    def __init__(self, world_size: int, rank: int) -> None:
        self.world_size = world_size
        self.rank = rank
        self._destroyed = False

    @property
    @abc.abstractmethod
    def backend(self) -> str:
        """The name of the way in which bytes move."""

    @abc.abstractmethod
    def destroy(self) -> None:
        """Frees its resources, and may be repeated. An override calls this one too."""
        self._destroyed = True

    @abc.abstractmethod
    def is_buffer_size_sufficient(
        self, tp_size: int, num_tokens: int, hidden_dim: int, dtype: Any, use_oneshot: Any = None
    ) -> bool:
        """Whether it has tp_size ranks, and was created for at least this many bytes."""

    # At exit the module's globals may have gone, and a filter may turn warnings into exceptions.
    def __del__(self, warn: Callable[..., None] = warnings.warn) -> None:
        if self._destroyed:
            return
        name = type(self).__name__
        complaints = [f"{name} was not destroyed: call destroy(), or use AllReduceFusionContext"]
        try:
            self.destroy()
        except Exception as error:
            complaints.append(f"{name} could not be cleaned up: {error!r}")
        for complaint in complaints:
            try:  # noqa: SIM105
                warn(complaint, ResourceWarning, stacklevel=2)
            except Exception:
                pass


class Workspace(_core.Workspace, AllReduceFusionWorkspace):
    """What create_allreduce_fusion_workspace gives. `with` finishes its calls and destroys it."""

    __module__ = "hetra.comm"
    _final_backend = ""
    _group: Group | None = None
    name: str  # unique in this process; torch.ops.hetra.allreduce_fusion takes it

    @property
    def backend(self) -> str:
        """Which of "shm", "staged", "cuda-ipc" and "nccl" it uses; "shm" until it has a device."""
        return self._final_backend or self._describe()[0]

    @property
    def fallback(self) -> str | None:
        """Why a faster back end is not in use."""
        return self._describe()[1] or None

    def empty(self, shape: int | Sequence[int], dtype: Any) -> Any:
        """An uninitialised tensor that peers can read in place when it is a call's input.

        It is PyTorch's for one of PyTorch's dtypes, NumPy's for one of NumPy's, and else Hetra's.
        """
        tensor = self._allocate(shape, dtype)
        kind = dtype if isinstance(dtype, type) else type(dtype)
        library = kind.__module__.partition(".")[0]
        return sys.modules[library].from_dlpack(tensor) if library in ("torch", "numpy") else tensor

    def destroy(self) -> None:
        """Does not wait, and calls already queued still run. Later ones raise InvalidStateError."""
        self._final_backend = self.backend
        self._destroyed = True
        self._group = None
        self._close()

    def _introduce(self, group: Group) -> None:
        """Stands in for __init__, since the extension makes the object."""
        self.world_size, self.rank = group.size, group.rank
        self._group = group
        self.name = f"workspace {next(_numbers)}"
        by_name[self.name] = self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if self._group is not None:
                self._group._finish_block(error)
        finally:
            self.destroy()

    def __repr__(self) -> str:
        return f"<hetra.comm.Workspace: {self.backend}, rank {self.rank} of {self.world_size}>"

    def __reduce__(self) -> str:
        raise TypeError("a workspace cannot be copied or pickled")


def read_backend(backend: str) -> str | None:
    """The back end that the name insists on."""
    if not isinstance(backend, str) or backend not in _AUTOMATIC + _BACKENDS:
        names = ", ".join(_AUTOMATIC + _BACKENDS)
        raise ValueError(f"backend is {backend!r}; it must be one of {names}")
    return backend if backend in _BACKENDS else None


def _create_group(group: Any, comm_backend: Communicator | None) -> Group:
    if group is not None:
        return Group.from_torch(group)
    if isinstance(comm_backend, TorchDistBackend):
        return Group.from_torch(comm_backend.group)
    if comm_backend is not None:
        return Group.from_communicator(comm_backend)
    return Group() if default_group() is None else Group.from_torch()


def create_allreduce_fusion_workspace(
    backend: str = "auto",
    world_size: int | None = None,
    rank: int | None = None,
    max_token_num: int | None = None,
    hidden_dim: int | None = None,
    dtype: Any = None,
    gpus_per_node: int | None = None,
    comm_backend: Communicator | None = None,
    force_oneshot_support: bool = False,
    group: Any = None,
    *,
    device: Any = None,
) -> Workspace:
    """Every rank calls it, and it blocks until all have.

    The ranks are those of `group`, Hetra's or PyTorch's; else of `comm_backend`; else of PyTorch's
    default group, if there is one; else of the launcher. `world_size` and `rank` are checked if
    they are given. The sizes are what is expected: a larger call works too. With no `device`, the
    workspace takes that of its first call.
    """
    ranks = group if isinstance(group, Group) else _create_group(group, comm_backend)
    try:
        for name, given, found in (
            ("world_size", world_size, ranks.size),
            ("rank", rank, ranks.rank),
        ):
            if given is not None and to_integer(given, name) != found:
                raise ValueError(
                    f"{name} is {given}, but this is rank {ranks.rank} of {ranks.size}"
                )
        sizes = max_token_num, hidden_dim, dtype
        workspace = Workspace._create(ranks, device, *sizes, read_backend(backend))
    except BaseException as error:
        if ranks is not group:
            ranks.abort(ascii(error))
            ranks.close()
        raise
    workspace._introduce(ranks)
    workspace._destroyed = False
    return workspace


class AllReduceFusionContext:
    """Takes create_allreduce_fusion_workspace's arguments. `with` gives the workspace, and destroys
    it on the way out.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._create = partial(create_allreduce_fusion_workspace, *arguments, **keywords)
        self._entered: list[Workspace] = []

    def __enter__(self) -> Workspace:
        self._entered.append(self._create())
        return self._entered[-1]

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._entered.pop().__exit__(kind, error, traceback)
