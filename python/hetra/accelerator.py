"""One interface to a back end's devices, random numbers, memory and streams, as in ColossalAI."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from contextlib import nullcontext
from types import SimpleNamespace

from hetra import _core
from hetra._autocast import autocast
from hetra._checks import wrong_type
from hetra._core import Device, Tensor
from hetra._dtype import DType
from hetra._errors import NotFoundError

TYPE_CHECKING = False  # importing typing would double the time that `import hetra` takes
if TYPE_CHECKING:
    from collections.abc import Iterable
    from contextlib import AbstractContextManager
    from typing import Any

__all__ = [
    "Accelerator",
    "BaseAccelerator",
    "DeviceProperties",
    "auto_set_accelerator",
    "get_accelerator",
    "set_accelerator",
]

_LOCAL_RANK_VARIABLES = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "SLURM_LOCALID",
)


def _local_rank() -> int:
    for name in _LOCAL_RANK_VARIABLES:
        if value := os.environ.get(name, "").strip():
            if not value.isdecimal():
                raise ValueError(f"{name} is {value!r}, which is not a rank")
            return int(value)
    return 0


class DeviceProperties(SimpleNamespace):
    """What a device is, under PyTorch's names."""

    name: str
    total_memory: int
    multi_processor_count: int
    major: int
    minor: int
    is_gpu: bool
    dtypes: tuple[DType, ...]


class BaseAccelerator(ABC):
    """Works on the back end called `name`. A `device` is one of its own, or None for the current.

    Its seeds, memory figures and autocast govern Hetra, not PyTorch.
    """

    support_set_device: bool = True

    def __init__(self, name: str, communication_backend: str, is_synchronous: bool) -> None:
        self._name = name
        self._communication_backend = communication_backend
        self._is_synchronous = is_synchronous

    @property
    def name(self) -> str:
        return self._name

    @property
    def communication_backend(self) -> str:
        """What carries its collectives."""
        return self._communication_backend

    @property
    def is_synchronous(self) -> bool:
        """Whether its default stream finishes work before returning."""
        return self._is_synchronous

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(name={self.name}, "
            f"communication_backend={self.communication_backend}, "
            f"is_synchronous={self.is_synchronous})"
        )

    def _device(self, device: object = None) -> Device:
        if device is None:
            return Device(self.name)
        found = Device(self.name, device) if hasattr(device, "__index__") else Device(device)
        if found.type != self.name:
            raise ValueError(f"device is {found}, but this accelerator is {self.name}")
        return found

    def _devices(self) -> list[Device]:
        return [Device(self.name, index) for index in range(self.device_count())]

    # Devices

    @abstractmethod
    def get_version(self) -> str:
        """The version of the back end or of its driver."""

    @abstractmethod
    def device_count(self) -> int:
        """Never fails: a driver's fault means zero."""

    def is_available(self) -> bool:
        return self.device_count() > 0

    def get_current_device(self) -> Device:
        return self._device()

    def current_device(self) -> int:
        """The current device's index."""
        return self._device().index

    def set_device(self, device: object = None) -> None:
        """For this thread, and for those that have set none. None picks by local rank."""
        if device is None:
            device = _local_rank() % max(1, self.device_count() if self.support_set_device else 1)
        chosen = self._device(device)
        _core.set_device(chosen)
        _core._set_default_device(chosen)

    def get_device_properties(self, device: object = None) -> DeviceProperties:
        facts = _core._device_properties(self._device(device))
        facts["dtypes"] = tuple(each for i, each in enumerate(DType) if facts["dtypes"] >> i & 1)
        return DeviceProperties(**facts)

    def get_device_name(self, device: object = None) -> str:
        return self.get_device_properties(device).name

    def get_device_capability(self, device: object = None) -> tuple[int, int]:
        properties = self.get_device_properties(device)
        return properties.major, properties.minor

    def utilization(self, device: object = None) -> int:
        """The percentage of the last sample period in which some work ran."""
        return _core._utilization(self._device(device))

    def synchronize(self, device: object = None) -> None:
        """Waits for all of the device's streams."""
        _core.synchronize(self._device(device))

    def set_to_device(self, models: Any) -> Any:
        """Moves one object or a list, of Hetra's or PyTorch's. A list of one gives the object."""
        device = self._device()

        def move(model: Any) -> Any:
            if not hasattr(model, "to"):
                raise TypeError(f"a {type(model).__name__} cannot be moved to a device")
            return model.to(device if isinstance(model, Tensor) else device.to_torch())

        moved = [move(model) for model in (models if isinstance(models, list) else [models])]
        return moved[0] if len(moved) == 1 else moved

    # Random numbers

    def _generator(self, device: object = None) -> _core.Generator:
        return _core.default_generator(self._device(device))

    def get_rng_state(self, device: object = None) -> Tensor:
        return self._generator(device).get_state()

    def get_rng_state_all(self) -> list[Tensor]:
        return [self.get_rng_state(device) for device in self._devices()]

    def set_rng_state(self, new_state: object, device: object = None) -> None:
        self._generator(device).set_state(new_state)

    def set_rng_state_all(self, new_states: Iterable[object]) -> None:
        """Takes one state for each device, and changes none unless all are good."""
        states, devices = list(new_states), self._devices()
        if len(states) != len(devices):
            raise ValueError(f"there are {len(states)} states for {len(devices)} devices")
        for state in states:
            _core.Generator().set_state(state)
        for state, device in zip(states, devices, strict=True):
            self.set_rng_state(state, device)

    def manual_seed(self, seed: int) -> None:
        self._generator().manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        for device in self._devices():
            self._generator(device).manual_seed(seed)

    def seed(self) -> None:
        """Seeds the current device at random."""
        self._generator().seed()

    def seed_all(self) -> None:
        """Gives every device one random seed."""
        self.manual_seed_all(_core.Generator().seed())

    def initial_seed(self) -> int:
        return self._generator().initial_seed()

    # Memory

    def empty_cache(self) -> None:
        """Gives the free segments of every device back to the driver."""
        for device in self._devices():
            _core._empty_cache(device)

    def memory_stats(self, device: object = None) -> dict[str, int]:
        """By the keys of torch.cuda.memory_stats."""
        return _core._memory_stats(self._device(device))

    def memory_allocated(self, device: object = None) -> int:
        return self.memory_stats(device)["allocated_bytes.all.current"]

    def max_memory_allocated(self, device: object = None) -> int:
        return self.memory_stats(device)["allocated_bytes.all.peak"]

    def memory_reserved(self, device: object = None) -> int:
        return self.memory_stats(device)["reserved_bytes.all.current"]

    def max_memory_reserved(self, device: object = None) -> int:
        return self.memory_stats(device)["reserved_bytes.all.peak"]

    def reset_peak_memory_stats(self, device: object = None) -> None:
        _core._reset_peaks(self._device(device))

    def reset_max_memory_allocated(self, device: object = None) -> None:
        """As in PyTorch, this resets every peak."""
        self.reset_peak_memory_stats(device)

    def reset_max_memory_cached(self, device: object = None) -> None:
        """As in PyTorch, this resets every peak."""
        self.reset_peak_memory_stats(device)

    def set_per_process_memory_fraction(self, fraction: float, device: object = None) -> None:
        _core._set_memory_fraction(self._device(device), fraction)

    def memory_summary(self, device: object = None, abbreviated: bool = False) -> str:
        """A table of the statistics. Abbreviated, it has no rows for the pools."""
        lines = _core._memory_summary(self._device(device)).splitlines(keepends=True)
        pools = ("  large pool", "  small pool") if abbreviated else ()
        return "".join(line for line in lines if not line.startswith(pools))

    def _snapshot(self) -> dict[str, Any]:
        import json

        snapshot: dict[str, Any] = json.loads(_core._memory_snapshot(self._device()))
        for segment in snapshot["segments"]:
            segment["segment_pool_id"] = tuple(segment["segment_pool_id"])
        return snapshot

    def memory_snapshot(self) -> list[dict[str, Any]]:
        """The segments of every device, with their blocks."""
        segments: list[dict[str, Any]] = self._snapshot()["segments"]
        return segments

    def record_memory_history(self, max_entries: int = 100_000, device: object = None) -> None:
        """Keeps the allocator's newest actions for `dump_snapshot`. 0 turns that off."""
        _core._record_history(self._device(device), max_entries)

    def dump_snapshot(self, filename: str | os.PathLike[str] = "dump_snapshot.pickle") -> None:
        """Saves the segments and the history in the form that PyTorch's memory viewer opens."""
        import pickle

        contents = pickle.dumps(self._snapshot(), protocol=4)
        with open(os.fspath(filename), "wb") as file:
            file.write(contents)

    # Streams and events

    def Stream(self, device: object = None, priority: int = 0, **kwargs: object) -> _core.Stream:
        """Further keywords, which PyTorch takes to name an existing stream, are ignored."""
        return _core.Stream(self._device(device), priority)

    def Event(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> _core.Event:
        return _core.Event(
            enable_timing=enable_timing, blocking=blocking, interprocess=interprocess
        )

    def current_stream(self, device: object = None) -> _core.Stream:
        return _core.current_stream(self._device(device))

    def default_stream(self, device: object = None) -> _core.Stream:
        return _core.default_stream(self._device(device))

    def set_stream(self, stream_: _core.Stream) -> None:
        _core.set_stream(stream_)

    def stream(self, stream_: _core.Stream | None) -> AbstractContextManager[_core.Stream | None]:
        """A scope in which the stream and its device are current. None changes nothing."""
        if stream_ is None:
            return nullcontext()
        if not isinstance(stream_, _core.Stream):
            raise wrong_type("stream_", "a hetra.Stream", stream_)
        return stream_

    def autocast(
        self, enabled: bool = True, dtype: object = DType.float16, cache_enabled: bool = True
    ) -> autocast:
        """A context manager and a decorator."""
        return autocast(enabled, dtype, cache_enabled)


class Accelerator(BaseAccelerator):
    """The accelerator of a back end that is built in or in a module: "cpu", "opencl", "cuda"."""

    def __init__(self, name: str) -> None:
        facts = _core._backend(name)
        if facts is None:
            known = ", ".join(_core._backend_names())
            raise ValueError(f"there is no accelerator {name!r}; there are {known}")
        super().__init__(name, facts["communication_library"], facts["synchronous"])
        self.support_set_device = facts["supports_set_device"]
        self._facts = facts

    def get_version(self) -> str:
        return str(self._facts["version"])

    def device_count(self) -> int:
        return int(self._facts["device_count"])


_chosen: BaseAccelerator | None = None


def _best_device() -> Device:
    for name in ("cuda", "opencl"):
        facts = _core._backend(name)
        for index in range(facts["device_count"] if facts else 0):
            if name == "cuda" or _core._device_properties(Device(name, index))["is_gpu"]:
                return Device(name, index)
    return Device("cpu")


def set_accelerator(accelerator: str | BaseAccelerator) -> None:
    """Chooses the process's accelerator, and makes a device of its current."""
    global _chosen
    if isinstance(accelerator, str):
        accelerator = Accelerator(accelerator)
    elif not isinstance(accelerator, BaseAccelerator):
        raise wrong_type("accelerator", "a name or a BaseAccelerator", accelerator)
    facts = _core._backend(accelerator.name)  # a subclass need have none behind it
    if facts and not facts["device_count"]:
        raise NotFoundError(f"{accelerator.name} has no devices: {facts['absence']}")
    if facts and _core.current_device().type != accelerator.name:
        accelerator.set_device(0)
    _chosen = accelerator


def auto_set_accelerator() -> None:
    """Chooses CUDA, or else an OpenCL GPU, or else the CPU."""
    device = _best_device()
    accelerator = Accelerator(device.type)
    if _core.current_device().type != device.type:
        accelerator.set_device(device)
    set_accelerator(accelerator)


def get_accelerator() -> BaseAccelerator:
    """The process's. If none was set, it is chosen automatically unless a device has been."""
    if _chosen is None and (name := _core.current_device().type) != "cpu":
        set_accelerator(name)
    if _chosen is None:
        auto_set_accelerator()
    assert _chosen is not None
    return _chosen
