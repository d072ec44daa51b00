"""Hetra's entry points for PyTorch.

Every `import torch` loads this module. So it stands outside the package, and imports nothing that
Python has not, until a back end is wanted.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from datetime import timedelta
    from typing import Any

_REPLACEABLE = ["gloo"]


def _create(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    import torch.distributed as dist

    from hetra.torch._extension import native

    backend = native.Backend("hetra", store, rank, size, timeout)
    # Given a whole group, PyTorch adds neither other devices' back ends nor its debug wrapper. It
    # does not tell a factory whether it has any to add.
    config = sys._getframe(1).f_locals.get("backend_config")
    is_alone = getattr(config, "device_backend_map", None) == {"cpu": "hetra"}
    is_debugging = dist.get_debug_level() == dist.DebugLevel.DETAIL
    return native.process_group(store, backend) if is_alone and not is_debugging else backend


def register_backend() -> None:
    """Lets torch.distributed take the name "hetra"."""
    import torch.distributed as dist

    dist.Backend.register_backend("hetra", _create, devices=["cpu"])


class _Gloo(type):
    """The type of what stands for ProcessGroupGloo where torch.distributed makes its groups."""

    original: Any
    has_announced = False

    def __call__(
        cls, store: Any, rank: int, size: int, timeout: Any = None, **keywords: Any
    ) -> Any:
        from torch.distributed import default_pg_timeout

        from hetra.torch._extension import native

        timeout = keywords.pop("options", timeout)
        if unsupported := [name for name, value in keywords.items() if value]:
            raise ValueError(f"Hetra has no {unsupported[0]}; take gloo out of HETRA_REPLACE")
        if rank == 0 and not cls.has_announced:
            print("hetra: replacing gloo for CPU tensors (HETRA_REPLACE)", file=sys.stderr)
        cls.has_announced = True
        timeout = getattr(timeout, "_timeout", timeout) or default_pg_timeout
        return native.Backend("gloo", store, rank, size, timeout)

    def __instancecheck__(cls, instance: object) -> bool:
        from torch._C._distributed_c10d import Backend

        return isinstance(instance, Backend) and instance.name() == "gloo"

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.original, name)


def replace_backends() -> None:
    """Takes over the collectives of those that HETRA_REPLACE names. May be repeated."""
    names = os.environ.get("HETRA_REPLACE", "").lower().replace(",", " ").split()
    if not names:
        return
    if not set(names) <= {*_REPLACEABLE, "all"}:
        raise ValueError(
            f"HETRA_REPLACE is '{os.environ['HETRA_REPLACE']}'; it must be a comma-separated list "
            f"of {', '.join(_REPLACEABLE)}, or all"
        )
    from torch.distributed import distributed_c10d as c10d

    if not isinstance(c10d.ProcessGroupGloo, _Gloo):
        c10d.ProcessGroupGloo = _Gloo("ProcessGroupGloo", (), {"original": c10d.ProcessGroupGloo})
