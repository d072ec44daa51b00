"""Uniform and normal f32 fills beside PyTorch's CPU generator, on one thread.

Usage: fills.py BUILD_FOLDER
"""

import ctypes
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

TARGET = 3.0
ROUNDS = 41
ELEMENTS_PER_ROUND = 1 << 20
F32 = 1


class View(ctypes.Structure):
    """A hetra_view, which only the library fills in and reads."""

    _fields_ = (("words", ctypes.c_int64 * 21),)


def microseconds(fill: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        fill()
    return (time.perf_counter() - start) / calls * 1e6


def compare(library: ctypes.CDLL, isa: str, name: str, count: int) -> dict[str, object]:
    tensor = torch.empty(count, dtype=torch.float32)
    view = library.hetra_view_1d(ctypes.c_void_p(tensor.data_ptr()), F32, ctypes.c_int64(count))
    fill = getattr(library, f"hetra_random_{name}")
    arguments = (None, ctypes.c_float(0), ctypes.c_float(1), ctypes.byref(view), None)

    def ours() -> None:
        if fill(*arguments) != 0:
            sys.exit(library.hetra_error_message().decode())

    peer = getattr(tensor, f"{name}_")
    mean, deviation = (0.5, 12**-0.5) if name == "uniform" else (0.0, 1.0)
    tensor.fill_(float("nan"))
    ours()
    if not abs(tensor.mean() - mean) + abs(tensor.std() - deviation) < 0.05:
        sys.exit(f"the {name} fill has mean {tensor.mean()} and deviation {tensor.std()}")

    calls = max(1, ELEMENTS_PER_ROUND // count)
    rounds = [(microseconds(ours, calls), microseconds(peer, calls)) for _ in range(ROUNDS)]
    return {
        "case": f"{name} f32 fill, {count} elements",
        "peer": "PyTorch",
        "ours_us": round(statistics.median(mine for mine, _ in rounds), 2),
        "peer_us": round(statistics.median(theirs for _, theirs in rounds), 2),
        "speedup": round(statistics.median(theirs / mine for mine, theirs in rounds), 2),
        "target": TARGET,
        "isa": isa,
    }


def main() -> None:
    torch.set_num_threads(1)
    library = ctypes.CDLL(str(Path(sys.argv[1]).resolve() / "libhetra.so"))
    library.hetra_error_message.restype = ctypes.c_char_p
    library.hetra_view_1d.restype = View
    isa = ctypes.c_char_p()
    if library.hetra_cpu_isa(ctypes.byref(isa)) != 0 or isa.value is None:
        sys.exit(library.hetra_error_message().decode())
    for name in ("uniform", "normal"):
        for count in (1 << 16, 1 << 20, 1 << 23):
            print(json.dumps(compare(library, isa.value.decode(), name, count)), flush=True)


if __name__ == "__main__":
    main()
