"""Tests that every back end must pass. BACKEND names one, which has at least two devices."""

import gc
import os
import pickle
import signal
import threading
import time
import weakref

import numpy as np
import pytest

import hetra
from hetra.dag import GPUFuture
from hetra.decorators import input_guard, tensor_cache
from package_helpers import held
from package_helpers.producers import Exchanger, Producer, TorchLike

BACKEND = os.environ["BACKEND"]
FIRST, SECOND = f"{BACKEND}:0", f"{BACKEND}:1"
MIB = 1 << 20


@pytest.fixture(autouse=True)
def accelerator():
    hetra.set_accelerator(BACKEND)
    chosen = hetra.get_accelerator()
    chosen.set_device(0)
    gc.collect()
    return chosen


def upload(values, device=FIRST):
    return hetra.from_dlpack(np.array(values, np.float32)).to(device).clone()


def in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def test_it_describes_itself_and_its_devices(accelerator):
    assert accelerator.name == BACKEND
    assert accelerator.is_synchronous == (BACKEND == "cpu")
    assert accelerator.support_set_device
    assert accelerator.is_available()
    assert accelerator.device_count() == 2
    assert accelerator.get_version()
    for fact in (BACKEND, accelerator.communication_backend, str(accelerator.is_synchronous)):
        assert f"={fact}" in repr(accelerator)
    properties = accelerator.get_device_properties(1)
    assert properties.name == accelerator.get_device_name(SECOND) != ""
    assert properties.total_memory > 8 * MIB
    assert properties.is_gpu == (BACKEND == "cuda")
    assert hetra.bfloat16 in properties.dtypes
    assert accelerator.get_device_capability(1) == (properties.major, properties.minor) != (0, 0)
    with pytest.raises(ValueError, match=f"no {BACKEND}:2"):
        accelerator.get_device_name(2)


def test_utilization_is_a_percentage(accelerator):
    hetra.zeros(4).tolist()
    if BACKEND == "toy":
        with pytest.raises(hetra.UnsupportedError, match="toy"):
            accelerator.utilization()
        return
    assert 0 <= accelerator.utilization() <= 100
    if BACKEND == "opencl":
        assert accelerator.utilization() == 0
        with held(accelerator.Stream()):
            assert accelerator.utilization() == 100


def test_the_device_that_is_set_is_also_that_of_new_threads(accelerator, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    accelerator.set_device()
    assert accelerator.current_device() == 1
    assert accelerator.get_current_device() == hetra.empty(1).device == hetra.Device(SECOND)
    assert in_thread(accelerator.current_device) == 1
    assert pickle.loads(pickle.dumps(hetra.current_device())) == hetra.Device(BACKEND, 1)


def test_values_survive_moves_and_casts(accelerator):
    values = [[1.0, -2.5, 3.0], [0.5, 448.0, 6.0]]
    tensor = upload(values)
    assert tensor.to(FIRST) is tensor
    moved = tensor.transpose(0, 1).to(SECOND, "bf16").to(hetra.float8_e4m3fn)
    assert (str(moved.device), moved.shape) == (SECOND, (3, 2))
    assert moved.tolist() == np.transpose(values).tolist()
    assert tensor[1, ::-2].tolist() == [6.0, 0.5]
    assert np.from_dlpack(tensor, device="cpu").tolist() == values
    accelerator.set_device(1)
    assert str(accelerator.set_to_device([tensor]).device) == SECOND
    assert [each.tolist() for each in accelerator.set_to_device([tensor, tensor])] == [values] * 2


def test_a_pickle_waits_for_the_values_and_returns_to_the_device(accelerator):
    tensor = hetra.zeros(2, device=SECOND)
    accelerator.synchronize(SECOND)
    hetra.fill(tensor, 3, stream=accelerator.Stream(SECOND))
    loaded = pickle.loads(pickle.dumps(tensor))
    assert (str(loaded.device), loaded.tolist()) == (SECOND, [3, 3])


def test_random_numbers_are_those_of_the_host_and_can_be_repeated(accelerator):
    accelerator.manual_seed_all(7)
    assert accelerator.initial_seed() == 7
    expected = hetra.fill_uniform(np.empty(12, np.float32), generator=hetra.Generator(7)).tolist()
    assert hetra.rand(4).tolist() == expected[:4]
    state, states = accelerator.get_rng_state(), accelerator.get_rng_state_all()
    assert (state.dtype, state.tolist()) == ("uint8", [7] + [0] * 7 + [4] + [0] * 7)
    assert hetra.rand(8).tolist() == expected[4:]
    accelerator.set_rng_state(state, 1)
    assert hetra.rand(8, device=SECOND).tolist() == expected[4:]
    with pytest.raises(ValueError, match="16 of uint8"):
        accelerator.set_rng_state_all([state, np.zeros(3, np.uint8)])
    assert accelerator.get_rng_state().tolist()[8] == 12
    accelerator.set_rng_state_all(states)
    assert hetra.rand(4).tolist() == expected[4:8]
    assert hetra.rand(4, device=SECOND).tolist() == expected[:4]


def test_seeding_reaches_one_device_or_all(accelerator):
    def seeds():
        return [hetra.default_generator(device).initial_seed() for device in (FIRST, SECOND)]

    accelerator.manual_seed_all(1)
    accelerator.manual_seed(-1)
    assert seeds() == [2**64 - 1, 1]
    accelerator.seed()
    assert seeds()[0] != 2**64 - 1
    assert seeds()[1] == 1
    accelerator.seed_all()
    assert seeds()[0] == seeds()[1] != 1


@pytest.mark.parametrize(
    "reset", ["reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"]
)
def test_memory_figures_follow_a_tensor(accelerator, reset):
    accelerator.empty_cache()
    getattr(accelerator, reset)(1)
    tensor = hetra.empty(1000, "uint8", SECOND)
    assert (accelerator.memory_allocated(1), accelerator.memory_reserved(1)) == (1024, 2 * MIB)
    assert accelerator.memory_stats(1)["requested_bytes.small_pool.current"] == 1000
    (segment,) = (each for each in accelerator.memory_snapshot() if each["device"] == 1)
    assert [block["requested_size"] for block in segment["blocks"]] == [1000, 0]
    assert "small pool" in accelerator.memory_summary(1)
    assert "pool" not in accelerator.memory_summary(1, abbreviated=True)
    del tensor
    assert (accelerator.memory_allocated(1), accelerator.max_memory_allocated(1)) == (0, 1024)
    accelerator.empty_cache()
    assert (accelerator.memory_reserved(1), accelerator.max_memory_reserved(1)) == (0, 2 * MIB)
    getattr(accelerator, reset)(1)
    assert accelerator.max_memory_allocated(1) == accelerator.max_memory_reserved(1) == 0


def test_the_fraction_is_a_limit(accelerator):
    total = accelerator.get_device_properties(0).total_memory
    accelerator.set_per_process_memory_fraction(4 * MIB / total)
    with pytest.raises(hetra.OutOfMemoryError, match="limit"):
        hetra.empty(12 * MIB, "uint8")
    with pytest.raises(ValueError, match=r"1\.5"):
        accelerator.set_per_process_memory_fraction(1.5)
    accelerator.set_per_process_memory_fraction(1)
    assert hetra.empty(12 * MIB, "uint8").nbytes == 12 * MIB


def test_stream_scopes_nest_and_restore(accelerator):
    near, far = accelerator.Stream(), accelerator.Stream(1, priority=-1)
    with accelerator.stream(near), accelerator.stream(None):
        with accelerator.stream(far):
            assert (accelerator.current_device(), accelerator.current_stream()) == (1, far)
            assert accelerator.current_stream(0) == near
            assert in_thread(accelerator.current_stream) == accelerator.default_stream(0)
        assert (accelerator.current_device(), accelerator.current_stream()) == (0, near)
    assert accelerator.current_stream() == accelerator.default_stream() != near
    accelerator.set_stream(far)
    assert (accelerator.current_device(), accelerator.current_stream(1)) == (0, far)
    accelerator.set_stream(accelerator.default_stream(1))
    assert (far.device_index, far.is_capturing()) == (1, False)


def test_events_order_streams_and_keep_time(accelerator):
    first, second, order = accelerator.Stream(), accelerator.Stream(), []
    start, end = accelerator.Event(enable_timing=True), accelerator.Event(enable_timing=True)
    assert start.device is None
    start.record(first)
    start.synchronize()
    with held(first):
        first.launch(order.append, 1)
        assert first.record_event(end) is end
        end.wait(second)
        second.launch(order.append, 2)
        assert (end.query(), second.query()) == (False, False)
        time.sleep(0.02)
    accelerator.synchronize()
    assert (order, end.query(), end.device) == ([1, 2], True, first.device)
    assert start.elapsed_time(end) >= 15


def test_an_event_that_was_made_for_a_device_is_recorded_there(accelerator):
    event = hetra.Event(SECOND)
    event.record()
    assert (str(event.device), accelerator.current_device()) == (SECOND, 0)


def test_an_exception_fails_the_stream_until_it_is_reset(accelerator):
    stream, ran = accelerator.Stream(), []
    with held(stream):
        stream.launch(divmod, 1, 0)
        stream.launch(ran.append, "skipped")
        event = stream.record_event()
    with pytest.raises(hetra.AbortedError, match="ZeroDivisionError") as caught:
        stream.synchronize()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(hetra.AbortedError):
        event.synchronize()
    stream.reset()
    stream.launch(ran.append, "ran")
    stream.synchronize()
    assert ran == ["ran"]


def after_default_waits(stream, then):
    hetra.default_stream().wait_stream(stream)
    then()


def when_memory_is_short(stream, then):
    accelerator = hetra.get_accelerator()
    hetra.empty(12 * MIB, "uint8").record_stream(stream)
    total = accelerator.get_device_properties(0).total_memory
    try:
        accelerator.set_per_process_memory_fraction(20 * MIB / total)
        then()
    finally:
        accelerator.set_per_process_memory_fraction(1)


WAITS = {
    "allocation": lambda stream, _: when_memory_is_short(stream, lambda: hetra.empty(3 * MIB)),
    "cache": lambda stream, _: when_memory_is_short(stream, hetra.get_accelerator().empty_cache),
    "stream": lambda stream, tensor: stream.synchronize(),
    "reset": lambda stream, tensor: stream.reset(),
    "event": lambda stream, tensor: stream.record_event().synchronize(),
    "device": lambda stream, tensor: hetra.synchronize(),
    "future": lambda stream, tensor: hetra.Future(None, stream).result(),
    "values": lambda stream, tensor: tensor.tolist(),
    "export": lambda stream, tensor: np.from_dlpack(tensor, device="cpu"),
    "default": lambda stream, _: after_default_waits(stream, hetra.default_stream().synchronize),
    "operation": lambda stream, _: after_default_waits(stream, lambda: hetra.zeros(1).tolist()),
}


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_interrupts_a_wait_and_leaves_the_work_alone(accelerator, wait):
    stream, tensor = accelerator.Stream(), hetra.zeros(2)
    accelerator.synchronize()
    accelerator.empty_cache()
    signal.signal(signal.SIGALRM, signal.default_int_handler)

    def interrupted():
        signal.setitimer(signal.ITIMER_REAL, 0.03)
        try:
            WAITS[wait](stream, tensor)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    with held(stream):
        hetra.fill(tensor, 5, stream=stream)
        with pytest.raises(KeyboardInterrupt):
            interrupted()
        assert not stream.query()
    assert tensor.tolist() == [5, 5]


def test_an_array_is_kept_until_the_stream_has_passed(accelerator):
    stream, tensor, array = accelerator.Stream(), hetra.empty(1000), np.full(1000, 3, np.float32)
    alive = weakref.ref(array)
    with held(stream):
        hetra.copy(array, tensor, stream=stream)
        del array
        assert alive() is not None
    stream.synchronize()
    assert alive() is None
    assert tensor.tolist() == [3] * 1000


def test_a_future_orders_every_stream_that_waits(accelerator):
    source, readers = hetra.zeros(3), [accelerator.Stream()]
    readers.append(accelerator.Stream() if accelerator.is_synchronous else hetra.default_stream())
    copies, writer = [hetra.empty(3) for _ in readers], accelerator.Stream()
    accelerator.synchronize()
    with held(writer):
        future = GPUFuture(hetra.fill(source, 2, stream=writer), "id", writer)
        for reader in readers:  # the first wait takes it out of the table
            with reader:
                assert future.wait() is source
        assert not any([future.done(), GPUFuture.gpu_futures, *(r.query() for r in readers)])
    for reader, copy in zip(readers, copies, strict=True):
        assert hetra.copy(source, copy, stream=reader).tolist() == [2, 2, 2]


def test_autocast_casts_caches_and_nests(accelerator):
    weight, count = upload([1, 2]), hetra.zeros(1, "int32")

    @accelerator.autocast(dtype="bfloat16")
    def lowered():
        return hetra.autocast_inputs("lower", weight)[0]

    assert hetra.autocast_inputs("lower", weight) == (weight,)
    with accelerator.autocast():
        cast, same, nothing = hetra.autocast_inputs("lower", weight, count, None)
        assert (cast.dtype, cast.tolist(), same, nothing) == ("float16", [1, 2], count, None)
        assert hetra.autocast_inputs("lower", weight)[0].data_ptr() == cast.data_ptr()
        assert lowered().dtype == "bfloat16"
        assert in_thread(hetra.autocast_dtype) is None
        hetra.fill(weight, 4)
        assert hetra.autocast_inputs("lower", weight)[0].tolist() == [4, 4]
    assert hetra.autocast_dtype() is None


def test_a_result_on_a_device_is_cached_until_someone_could_have_written_it(accelerator):
    cached, x = tensor_cache(hetra.Tensor.clone), upload([1, 2])
    assert cached(x) is cached(x)
    hetra.fill(x, 3)
    assert cached(x).tolist() == [3, 3]
    hetra.fill(Producer(x), 4)
    assert cached(x).tolist() == [4, 4]


def test_the_input_guard_runs_on_the_inputs_device_and_restores_the_current(accelerator):
    @input_guard
    def where(x, other=None, fail=False):
        if fail:
            raise KeyError
        return accelerator.current_device(), x.is_contiguous(), x.tolist()

    far = upload([1, 2, 3], SECOND)[::2]
    assert where(far) == (1, True, [1, 3])
    if BACKEND != "cpu":
        assert where(hetra.zeros(1, device="cpu"), other=far) == (1, True, [0])
    with pytest.raises(KeyError):
        where(far, fail=True)
    with pytest.raises(ValueError, match=f"on {SECOND} and on {FIRST}"):
        where(far, other=hetra.empty(1))
    assert accelerator.current_device() == 0


def test_the_norm_has_the_bits_of_the_host():
    rows, gamma = np.random.default_rng(0).normal(size=(2, 3, 64)), np.linspace(0, 1, 64)
    on_host, on_device = (
        hetra.add_rms_norm(*(upload(each, device) for each in (*rows, gamma))).tolist()
        for device in ("cpu", SECOND)
    )
    assert on_device == on_host


if BACKEND == "cuda":

    def test_a_producer_is_told_the_current_stream():
        producer, stream = Producer(hetra.empty(1)), hetra.Stream()
        hetra.fill(producer, 1)
        with stream:
            hetra.fill(producer, 2)
        assert producer.streams == [1, stream.native_handle]
        stream.synchronize()
        assert producer.tensor.tolist() == [2]

    def test_an_export_orders_the_consumers_stream_without_blocking():
        tensor, writer, consumer = hetra.empty(1), hetra.Stream(), hetra.Stream()
        with held(writer):
            hetra.fill(tensor, 1, stream=writer)
            tensor.__dlpack__(stream=consumer.native_handle)
            assert not consumer.query()

    def test_a_producer_may_destroy_its_stream_after_a_call():
        tensor, Exchanger.stream = hetra.empty(2), hetra.Stream()
        hetra.fill(Exchanger(tensor), 1)
        Exchanger.stream.synchronize()
        Exchanger.stream = None
        hetra.synchronize()
        assert tensor.tolist() == [1, 1]

    LASTING = hetra.Stream(FIRST)  # as PyTorch's are

    @pytest.mark.parametrize("producer", [Exchanger, TorchLike])
    def test_work_runs_on_the_producers_current_stream(producer):
        tensor, Exchanger.stream = hetra.zeros(2), LASTING
        theirs = producer(tensor)
        hetra.synchronize()
        with held(Exchanger.stream):
            hetra.fill(theirs, 1)
            assert hetra.default_stream().query()
            assert tensor.tolist() == [0, 0]
        Exchanger.stream.synchronize()
        assert tensor.tolist() == [1, 1]

    @pytest.mark.parametrize("is_given", [False, True])
    @pytest.mark.parametrize("producer", [Exchanger, TorchLike])
    def test_hetras_streams_are_ordered_with_the_producers(producer, is_given):
        tensor, copy, Exchanger.stream = hetra.zeros(2), hetra.zeros(2), LASTING
        theirs, stream = producer(tensor), hetra.Stream() if is_given else None
        hetra.synchronize()
        with held(Exchanger.stream):
            hetra.fill(theirs, 1)
            hetra.copy(theirs, copy, stream=stream)
            assert not (stream or hetra.default_stream()).query()
        assert copy.tolist() == [1, 1]
