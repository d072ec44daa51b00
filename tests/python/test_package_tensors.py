"""Tensors, and the borrowing of other libraries' through DLPack."""

import copy
import pickle
import sys
import time
import weakref

import numpy as np
import pytest
import torch
from package_helpers import held
from package_helpers.producers import Exchanger, LegacyProducer, Producer
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.cuda import _memory_viz

import hetra


@pytest.mark.parametrize("dtype", hetra.DType)
def test_each_dtype_crosses_to_pytorch_and_back_without_a_copy(dtype):
    theirs = getattr(torch, dtype)
    tensor = hetra.empty((2, 3), theirs)
    assert tensor.dtype is dtype is getattr(hetra, dtype)
    exported = torch.from_dlpack(tensor)
    assert (exported.dtype, exported.data_ptr()) == (theirs, tensor.data_ptr())
    back = hetra.from_dlpack(exported.t())
    assert (back.dtype, back.stride(), back.data_ptr()) == (dtype, (1, 3), tensor.data_ptr())


@pytest.mark.parametrize("dtype", [np.int16, np.dtype("i2"), "i16", "int16", torch.int16])
def test_a_dtype_may_be_anyones(dtype):
    assert hetra.zeros(2, dtype).dtype is hetra.int16


@pytest.mark.parametrize(
    "dtype", ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"]
)
def test_values_come_out_as_numpy_gives_them(dtype):
    array = np.array([[-1, 0], [100, -128]]).astype(dtype).T
    assert repr(hetra.from_dlpack(array).tolist()) == repr(array.tolist())


def test_packed_codes_are_not_numbers():
    codes = hetra.zeros(1, hetra.float4_e2m1fn_x2)
    for read in (hetra.Tensor.tolist, hetra.Tensor.item, bool):
        with pytest.raises(hetra.UnsupportedError, match="two codes"):
            read(codes)


def test_one_element_is_a_number_and_a_truth_value():
    tensor = hetra.from_dlpack(np.array([[0, 2.5]], np.float32)).to("bf16")
    assert [tensor[0, 1].item(), tensor[:, 1:].item()] == [2.5, 2.5]
    assert [bool(tensor[0, 1]), bool(tensor[0, 0]), bool(tensor[:, :1])] == [True, False, False]
    assert [float(tensor[0, 1]), int(tensor[0, 1])] == [2.5, 2]
    assert int(hetra.from_dlpack(np.array([2**63 - 1]))) == 2**63 - 1
    for several, count in ((tensor, 2), (tensor[:0], 0)):
        for read in (hetra.Tensor.item, bool, int, float):
            with pytest.raises(ValueError, match=f"of {count} elements has no single value"):
                read(several)


def test_a_stride_can_be_asked_for_by_its_dimension():
    tensor = hetra.empty((2, 3, 4))[:, ::-1]
    assert [tensor.stride(dim) for dim in range(-3, 3)] == [12, -4, 1] * 2
    for dim in (-4, 3):
        with pytest.raises(IndexError, match=f"dim is {dim}, but the tensor has rank 3"):
            tensor.stride(dim)


def test_tensors_compare_by_identity_and_never_with_a_number():
    tensor = hetra.zeros(1)
    assert [None, tensor.clone(), tensor].index(tensor) == {tensor: 2}[tensor]
    for compare in (lambda: tensor == 0, lambda: tensor != 0.5, lambda: tensor < 1):
        with pytest.raises(TypeError, match="compare its item"):
            compare()


def test_iteration_gives_views_of_the_rows():
    array = np.arange(6).reshape(3, 2)
    first, *_, last = tensor = hetra.from_dlpack(array)
    hetra.fill(last, 9)
    assert [row.tolist() for row in tensor] == array.tolist() == [[0, 1], [2, 3], [9, 9]]
    assert list(tensor[:0]) == []
    with pytest.raises(TypeError, match="rank 0"):
        iter(first[0])
    with pytest.raises(TypeError, match="cannot be searched"):
        _ = 1 in first


@pytest.mark.parametrize("dtype", hetra.DType)
def test_a_pickle_keeps_every_bit_and_shares_no_memory(dtype):
    noise = torch.arange(48, dtype=torch.uint8) * 37 & (1 if dtype == "bool" else 255)
    whole = hetra.from_dlpack(noise.view(getattr(torch, dtype))).reshape((2, -1))
    for tensor in (whole.transpose(0, 1), whole[1, 2], whole[:0]):
        for loaded in (pickle.loads(pickle.dumps(tensor)), copy.deepcopy(tensor)):
            assert (loaded.shape, loaded.dtype) == (tensor.shape, dtype)
            assert loaded.data_ptr() != tensor.data_ptr() or not tensor.numel()
            found, expected = (
                torch.from_dlpack(each.clone().reshape(-1)).view(torch.uint8).tolist()
                for each in (loaded, tensor)
            )
            assert found == expected


# Files hold these, so they must load in every later version.
SAVED_TENSOR = b"chetra._core\n_load_tensor\n(I1\nC\x04\x01\x00\xff\xff(I2\ntVi16\nVcpu:0\ntR."
SAVED_GENERATOR = b"chetra\nGenerator\n(tRC\x10\xef\xcd\xab\x89gE#\x01\x08\0\0\0\x04\0\0\0b."
SAVED_VALUES = {
    b"chetra\nDevice\n(Vcpu:0\ntR.": hetra.Device("cpu:0"),
    b"chetra\nDType\n(Vbfloat16\ntR.": hetra.bfloat16,
    b"chetra.comm\nAllReduceFusionPattern\n(I0\ntR.": hetra.comm.AllReduceFusionPattern.kAllReduce,
    b"chetra.comm\nQuantizationSFLayout\n(I2\ntR.": hetra.comm.QuantizationSFLayout.LINEAR,
}


def test_saved_pickles_load_and_are_what_is_written():
    tensor = pickle.loads(SAVED_TENSOR)
    assert (tensor.tolist(), tensor.dtype) == ([1, -1], "int16")
    assert tensor.__reduce__()[1] == (1, b"\x01\x00\xff\xff", (2,), "i16", "cpu:0")
    for saved, value in SAVED_VALUES.items():
        assert repr(pickle.loads(saved)) == repr(value)
        assert b"._" not in pickle.dumps(value)


def test_a_pickled_or_copied_generator_goes_on_from_the_same_place():
    saved = pickle.loads(SAVED_GENERATOR)
    for generator in (copy.copy(saved), pickle.loads(pickle.dumps(saved)), saved):
        drawn = hetra.fill_integers(np.empty(4, np.int32), 0, 100, generator=generator)
        assert drawn.tolist() == [27, 64, 15, 24]
    with pytest.raises(ValueError, match="format version 1 and needs a later Hetra"):
        pickle.loads(SAVED_GENERATOR.replace(b"\x08", b"\x09"))


def test_a_damaged_or_newer_pickle_is_refused():
    with pytest.raises(ValueError, match="data has 4 bytes, not 6"):
        pickle.loads(SAVED_TENSOR.replace(b"I2", b"I3"))
    with pytest.raises(hetra.IncompatibleError, match=r"pickled in format 2, and Hetra .* reads 1"):
        pickle.loads(SAVED_TENSOR.replace(b"I1", b"I2"))


def test_a_cast_to_a_dtype_that_hetra_lacks_blames_the_dtype():
    for dtype in (torch.complex64, np.complex64):
        with pytest.raises(ValueError, match=r"dtype is .*complex64"):
            hetra.zeros(1).to(dtype)
    assert hetra.zeros(1).to(np.int64(0)).dtype == "float32"


def test_indexing_agrees_with_numpy():
    array = np.arange(60).reshape(3, 4, 5)
    tensor, random = hetra.from_dlpack(array), np.random.default_rng(0)
    bounds, steps = [None, *range(-6, 7)], [None, -9, -2, -1, 2, 9]
    for _ in range(500):
        choices = [
            [int(random.integers(-3, 3)), slice(*random.choice(bounds, 2), random.choice(steps))]
            for _ in range(random.integers(4))
        ]
        key = [each[random.integers(2)] for each in choices]
        if random.integers(2):
            key.insert(random.integers(len(key) + 1), ...)
        assert tensor[tuple(key)].tolist() == array[tuple(key)].tolist(), key
    for key in (3, -4, (0, 0, 0, 0)):
        with pytest.raises(IndexError):
            tensor[key]
    assert tensor.reshape((-1, 10)).shape == (6, 10)


@pytest.mark.parametrize(
    "export",
    [
        Producer,
        LegacyProducer,
        Exchanger,
        lambda array: array.__dlpack__(),
        lambda array: array.__dlpack__(max_version=(1, 0)),
    ],
)
def test_every_protocol_exports_the_memory_itself_and_gives_it_back(export):
    array = np.zeros(4, np.float32)
    references = sys.getrefcount(array)
    hetra.fill(export(array[::-2]), 1)
    tensor = hetra.from_dlpack(export(array[:1]))
    hetra.fill(tensor, 2)
    assert array.tolist() == [2, 1, 0, 1]
    assert sys.getrefcount(array) > references
    del tensor
    assert sys.getrefcount(array) == references


def test_numpy_takes_a_tensor_as_an_array():
    tensor = hetra.zeros(2)
    np.asarray(tensor)[0] = 1
    np.array(tensor)[1] = 2
    assert repr(np.asarray(tensor, np.int8).tolist()) == "[1, 0]"


def test_a_capsule_is_used_once():
    capsule = np.zeros(1).__dlpack__()
    hetra.from_dlpack(capsule)
    with pytest.raises(TypeError, match="has been used"):
        hetra.from_dlpack(capsule)


@pytest.mark.parametrize("export", [lambda array: array, Exchanger, hetra.from_dlpack])
def test_a_read_only_array_is_an_input_but_no_output(export):
    array = np.ones(3, np.float32)
    array.flags.writeable = False
    assert hetra.copy(export(array), np.zeros(3, np.float32)).tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match=r"output is written, but .*read-only"):
        hetra.fill(export(array), 0)
    assert array.tolist() == [1, 1, 1]


def test_a_read_only_tensor_stays_so_when_it_is_exported():
    tensor = hetra.from_dlpack(np.frombuffer(b"abc", np.uint8))
    assert tensor.read_only
    assert not np.from_dlpack(tensor).flags.writeable
    assert np.from_dlpack(tensor, copy=True).flags.writeable
    with pytest.raises(BufferError):
        tensor.__dlpack__()


class Wrapper(torch.Tensor):
    """Like a DTensor, it has a pointer but no elements there."""

    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (4,), strides=(1,), storage_offset=3)

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


def fake():
    with FakeTensorMode():
        return torch.ones(8)[4:]


def freed(start):
    whole = torch.ones(start + 4)
    part = whole[start:]
    whole.untyped_storage().resize_(0)
    return part


UNREADABLE = {
    "meta": (lambda: torch.ones(4, device="meta"), "cannot export"),
    "sparse": (lambda: torch.ones(4).to_sparse(), "cannot export"),
    "fake": (fake, "memory of its own"),
    "wrapper": (Wrapper, "memory of its own"),
    "negated": (lambda: torch.ones(4, dtype=torch.cfloat).conj().imag, "resolve_neg"),
    "one negated": (lambda: torch.ones(1, dtype=torch.cfloat).conj().imag, "resolve_neg"),
    "conjugated": (lambda: torch.ones(4, dtype=torch.cfloat).conj(), "complex"),
    "zero": (lambda: torch._efficientzerotensor(4), "NULL"),
    "functional": (lambda: torch._to_functional_tensor(torch.ones(4)), "NULL"),
    "freed": (lambda: freed(0), "NULL"),
    "freed with an offset": (lambda: freed(100_000), "freed"),
    "nine dimensions": (lambda: torch.ones([1] * 9), "9"),
    "swapped bytes": (lambda: np.ones(4, ">f4"), "cannot export"),
    "unaligned": (lambda: np.zeros(17, np.uint8)[1:].view(np.float32), "align"),
    "list": (lambda: [1.0] * 4, "not list"),
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_what_is_not_plain_memory_is_refused_by_name(kind):
    make, words = UNREADABLE[kind]
    with pytest.raises((TypeError, ValueError), match=f"^input.*{words}"):
        hetra.copy(make(), np.empty(4, np.float32))


def test_the_interpreter_collects_what_a_stream_has_finished_with():
    stream, array = hetra.Stream(), np.zeros(4)
    alive = weakref.ref(array)
    with held(stream):
        hetra.fill(hetra.from_dlpack(array), 1, stream=stream)
        del array
        assert alive() is not None
    deadline = time.monotonic() + 30
    while alive() is not None and time.monotonic() < deadline:
        time.sleep(0.001)
    assert alive() is None


@pytest.mark.parametrize("use", [hetra.from_dlpack, lambda tensor: hetra.fill(tensor, 1)])
def test_memory_that_is_in_use_outlasts_the_cast_of_its_module(use):
    module = torch.nn.Linear(2, 2)
    storage = weakref.ref(module.weight.untyped_storage())
    with held(hetra.Stream()) as stream, stream:
        user = use(module.weight)
        module.half()
        assert storage() is not None
    del user
    stream.synchronize()
    assert storage() is None


def test_a_write_gives_a_pytorch_tensor_a_new_version_and_a_read_does_not():
    x, residual, gamma = torch.ones(2, 8), torch.ones(2, 8), torch.nn.Parameter(torch.ones(8))
    loss = (residual * gamma).sum()
    with torch.no_grad():
        y = hetra.add_rms_norm(x, residual, gamma, residual_out=residual)
    assert [each._version for each in (x, residual, gamma, y)] == [0, 1, 0, 0]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    graph = hetra.dag.Graph()
    with graph.compile(graph.copy(graph.input((2, 8)))) as compiled:
        compiled(x, out=y)
    assert (x._version, y._version) == (0, 1)


def test_calls_leak_no_references():
    x, gamma, stream = torch.ones(2, 8), np.ones(8, np.float32), hetra.Stream()
    before = [sys.getrefcount(each) for each in (x, gamma, stream)]
    for where in (None, stream):
        made = weakref.ref(hetra.add_rms_norm(x, x, gamma, stream=where))
        with pytest.raises(ValueError, match="gamma"):
            hetra.add_rms_norm(x, x, gamma[:4], stream=where)
        stream.synchronize()
        assert made() is None
    del where
    assert [sys.getrefcount(each) for each in (x, gamma, stream)] == before


def test_the_accelerator_moves_a_module():
    module = torch.nn.Linear(1, 1)
    assert hetra.Accelerator("cpu").set_to_device(module) is module
    assert hetra.Device(torch.device("cpu")).to_torch() == torch.device("cpu")


def test_a_stored_random_state_gives_the_documented_values():
    accelerator = hetra.Accelerator("cpu")
    accelerator.set_rng_state(
        np.frombuffer(bytes.fromhex("efcdab89674523010800000004000000"), "u1")
    )
    assert hetra.fill_integers(np.empty(4, np.int32), 0, 100).tolist() == [27, 64, 15, 24]


def test_pytorchs_viewer_reads_a_saved_snapshot(tmp_path):
    accelerator = hetra.Accelerator("cpu")
    accelerator.record_memory_history()
    tensor = hetra.empty(13 << 20, "uint8")
    accelerator.dump_snapshot(tmp_path / "snapshot.pickle")
    accelerator.record_memory_history(0)
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())
    assert f"segments: {len(snapshot['segments'])}\n" in _memory_viz.segsum(snapshot)
    assert ":13.0MiB]" in _memory_viz.trace(snapshot)
    assert snapshot["device_traces"][0][-1]["addr"] == tensor.data_ptr()
