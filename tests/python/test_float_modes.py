"""The caller's rounding and flushing modes change no bit, in the arguments that are numbers too."""

import contextlib
import ctypes
import platform

import numpy as np
import pytest
import torch

import hetra
from hetra import comm, dag

LIBM = ctypes.CDLL("libm.so.6")
DOWNWARD, UPWARD, TOWARD_ZERO = {
    "x86_64": (0x400, 0x800, 0xC00),
    "aarch64": (0x800000, 0x400000, 0xC00000),
}[platform.machine()]
X = np.random.default_rng(0).standard_normal((3, 64), dtype=np.float32) / 8
GAMMA = np.zeros(64, np.float32)
SUBNORMALS = np.array([1e-40, -1e-45, -0.0], np.float32)


@contextlib.contextmanager
def hostile(rounding):
    assert LIBM.fesetround(rounding) == 0
    assert torch.set_flush_denormal(True)
    try:
        yield
    finally:
        LIBM.fesetround(0)
        torch.set_flush_denormal(False)


def fused(number):
    with comm.create_allreduce_fusion_workspace(group=comm.Group()) as workspace:
        options = {"rms_gamma": GAMMA, "rms_eps": number, "weight_bias": number}
        return comm.allreduce_fusion(X, workspace, 1, **options)


def in_a_graph(number):
    graph = dag.Graph(comm.Group())
    x, gamma = graph.input(X.shape), graph.input(GAMMA.shape)
    outputs = graph.add_rms_norm(x, x, gamma, eps=number, weight_bias=number)
    return graph.compile(*outputs)(X, GAMMA)[0]


def random(function, *arguments):
    return function(*arguments, generator=hetra.Generator(1))


OPERATIONS = {
    "norm": lambda number: hetra.add_rms_norm(X, X, GAMMA, number, weight_bias=number),
    "fused": fused,
    "graph": in_a_graph,
    "fill": lambda number: hetra.fill(np.empty(1, np.float32), number),
    "uniform": lambda number: random(hetra.fill_uniform, np.empty_like(X), -number, number),
    "normal": lambda number: random(hetra.fill_normal, np.empty_like(X), number, number),
    "dropout": lambda number: random(hetra.dropout, X, number),
}


@pytest.mark.parametrize("rounding", [DOWNWARD, UPWARD, TOWARD_ZERO])
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_gives_the_same_bits(name, rounding):
    for number in (0.1, 0.7, 1e-40):  # the nearest f32 is above, below, and subnormal
        with hostile(rounding):
            result = OPERATIONS[name](number)
        expected = OPERATIONS[name](number)
        assert np.from_dlpack(result).tobytes() == np.from_dlpack(expected).tobytes()


def test_a_number_becomes_the_float_that_numpy_makes_of_it():
    rng = np.random.default_rng(0)
    floats = rng.integers(0, 0x7F7FFFFF, 300, np.uint32) >> rng.integers(0, 20, 300, np.uint32)
    ties = (floats.view(np.float32).astype(float) + (floats + 1).view(np.float32)) / 2
    numbers = [*ties, *np.nextafter(ties, 0), *-np.nextafter(ties, np.inf), 5e-324, 2**-150]
    one, zero = np.ones(1, np.float32), np.zeros(1, np.float32)
    with hostile(UPWARD):
        got = [hetra.add_rms_norm(one, None, zero, 0, weight_bias=number) for number in numbers]
    assert np.array_equal(np.concatenate(got), np.array(numbers, np.float32))
    with pytest.raises(ValueError, match="weight_bias is inf"), hostile(TOWARD_ZERO):
        hetra.add_rms_norm(one, None, zero, weight_bias=1e39)


def test_subnormals_reach_a_list():
    with hostile(DOWNWARD):
        values = hetra.from_dlpack(SUBNORMALS).tolist()
    assert np.array(values).tobytes() == SUBNORMALS.astype(float).tobytes()
