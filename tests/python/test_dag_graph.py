"""Graphs, built and run from Python."""

import gc
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from package_helpers import held
from ranks import TIMEOUT, on_ranks

import hetra
from hetra.dag import DAGOperationFuture, Graph, Spec


def numbers(rank=0):
    return np.arange(8, dtype=np.float32).reshape(2, 4) + 10 * rank


def graph_of(function, **options):
    graph = Graph(convert=np.from_dlpack)
    x = graph.input((2, 4), name="x")
    return graph.compile(graph.call(function, x, out=x), **options)


def test_functions_constants_and_copies_give_the_outputs_in_the_order_asked():
    graph = Graph(convert=np.from_dlpack)
    x, weight = graph.input((2, 4), np.float32), graph.constant(numbers(1).T)
    product = graph.call(np.matmul, x, weight, out=Spec((2, 2)))
    quotient, remainder = graph.call(np.divmod, product, graph.input(()), out=[product, product])
    with graph.compile(graph.copy(remainder, "float16"), quotient) as compiled:
        given = np.zeros((2, 2), np.float32)
        results = compiled(numbers(), np.array(7, np.float32), out=[None, given])
    assert results[1] is given
    assert results[0].dtype == np.float16
    assert np.array_equal(results[::-1], np.divmod(numbers() @ numbers(1).T, 7))
    with pytest.raises(hetra.InvalidStateError, match="the graph has been closed"):
        compiled(numbers(), np.array(7, np.float32))
    compiled.teardown()


def test_a_function_gets_hetras_tensors_and_may_keep_them():
    kept = []

    def keep(x, y):
        kept.extend([x, hetra.copy(x, y)])

    graph = Graph()
    x = graph.input(3)
    with graph.compile(graph.copy(graph.call(keep, x, out=x))) as compiled:
        assert compiled(hetra.fill(hetra.empty(3), 5)).tolist() == [5] * 3
    others = [hetra.zeros(3) for _ in range(8)]
    assert [(each.tolist(), each.read_only) for each in kept] == [([5] * 3, True), ([5] * 3, False)]
    assert others[0].tolist() == [0] * 3


@pytest.mark.parametrize("overlap", [True, False])
def test_every_kind_of_transfer(overlap):
    gamma = np.linspace(1, 2, 4, dtype=np.float32)

    def run(group):
        graph = Graph(group)
        x, weight, other = graph.input((2, 4)), graph.constant(gamma), 1 - group.rank
        graph.add_dependency(graph.barrier(), graph.send(x, other, tag=3))
        outputs = [
            graph.all_reduce(x),
            graph.all_gather(x),
            graph.broadcast(x if group.rank == 1 else Spec((2, 4)), root=1),
            graph.receive((2, 4), "float32", other, tag=3),
            *graph.add_rms_norm(x, x, weight, 0.5, all_reduce=True),
            graph.add_rms_norm(x, None, weight, 0.5, weight_bias=1)[0],
        ]
        with graph.compile(*outputs, overlap=overlap) as compiled:
            assert compiled.info()["streams"] == (2 if overlap else 0)
            runs = [compiled.run(numbers(group.rank)) for _ in range(6)]
        return runs[-1].result(TIMEOUT)

    def norm(h):
        return h / np.sqrt((h * h).mean(axis=1, keepdims=True) + 0.5)

    total = numbers(0) + numbers(1)
    for rank, results in enumerate(on_ranks(2, run)):
        h = total + numbers(rank)
        expected = [total, [numbers(0), numbers(1)], numbers(1), numbers(1 - rank)]
        expected += [norm(h) * gamma, h, norm(numbers(rank)) * (1 + gamma)]
        for result, value in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, value, rtol=1e-6)


def test_a_function_runs_while_a_transfer_waits_for_it_to_have():
    worked = threading.Event()

    def run(group):
        graph = Graph(group, convert=np.from_dlpack)
        x = graph.input((2, 4))
        total = graph.all_reduce(graph.copy(x), name="the sum")
        graph.call(lambda _: worked.set(), graph.copy(x), name="work")
        with graph.compile(total) as compiled:
            assert compiled.info()["streams"] == 2
            assert group.rank == 0 or worked.wait(TIMEOUT)
            assert all(word in compiled.to_dot() for word in ("digraph", "the sum", "work"))
            return compiled(numbers())

    assert np.array_equal(on_ranks(2, run), [2 * numbers()] * 2)


def test_a_run_outlives_its_graph_and_then_lets_go_of_everything():
    class Doubler:
        def __call__(self, x, y):
            np.add(x, x, y)

    function, x, finished = Doubler(), numbers(), threading.Event()
    function.graph = graph_of(function)  # a cycle
    watches = [weakref.ref(function), weakref.ref(x)]
    with held(hetra.Stream()) as stream:
        run = function.graph.run(x, stream=stream)
        run.add_done_callback(lambda _: finished.set())
        del function, x
        gc.collect()
        assert isinstance(run, DAGOperationFuture)
        assert not run.done()
        with pytest.raises(hetra.TimeoutError):
            run.result(0)
        assert run.wait(stream) is not None
    assert np.array_equal(run.result(TIMEOUT), 2 * numbers())
    assert finished.wait(TIMEOUT)
    stream.synchronize()
    hetra.synchronize()
    gc.collect()
    assert [watch() for watch in watches] == [None, None]


def test_each_failed_run_has_its_own_exception_as_its_cause():
    def pick(x, y):
        y[...] = {0.0: 1}[float(x[0, 0])]

    compiled = graph_of(pick)
    with held(hetra.Stream()) as stream:
        runs = [compiled.run(numbers(rank), stream=stream) for rank in (1, 2, 0)]
    assert runs[2].result(TIMEOUT)[0, 0] == 1
    for key in (20, 10, 10):
        with pytest.raises(hetra.AbortedError, match=f"pick.*KeyError.{key}") as caught:
            runs[key // 10 - 1].result(TIMEOUT)
        assert caught.value.__cause__.args == (key,)
        assert caught.value.__cause__.__traceback__.tb_next.tb_frame.f_code is pick.__code__


def test_a_failed_node_reaches_the_other_ranks():
    def run(group):
        graph = Graph(group)
        x = graph.input(4)
        y = graph.call(lambda x, y: hetra.fill(y, 1 / group.rank), x, out=x, name="divide")
        with pytest.raises(hetra.AbortedError, match=r"divide.*ZeroDivisionError") as caught:
            graph.compile(graph.all_reduce(y))(hetra.zeros(4))
        return type(caught.value.__cause__)

    assert on_ranks(2, run) == [ZeroDivisionError, type(None)]


@pytest.mark.parametrize(
    "function",
    [lambda x, y: x * 2, lambda x, y: x, lambda x, y: (x + 1, None), lambda x, y: float(x.sum())],
)
def test_a_function_that_returns_its_result_instead_of_writing_it_fails(function):
    with pytest.raises(hetra.AbortedError, match="returned a value of type") as caught:
        graph_of(function)(numbers())
    assert isinstance(caught.value.__cause__, TypeError)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: np.negative(x, out=y),
        lambda x, y: np.negative(x[::-1], out=y[::-1]),
        lambda x, y: [None, np.negative(x, out=y), 3],
        lambda x, y: (np.copyto(y, -x), None),
    ],
)
def test_a_function_may_return_the_output_that_it_wrote(function):
    assert np.array_equal(graph_of(function)(numbers()), -numbers())


def test_the_failure_of_a_dropped_run_is_raised_once_by_the_next_run_or_the_end_of_with():
    compiled = graph_of(lambda x, y: y.fill(1 / int(x[0, 0])))
    compiled.run(numbers(0))
    with pytest.raises(hetra.AbortedError, match="ZeroDivisionError") as caught:
        compiled(numbers(1))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(hetra.AbortedError):
        compiled(numbers(0))
    assert compiled(numbers(1))[0, 0] == np.float32(0.1)
    stream = hetra.Stream()
    stream.launch(time.sleep, 0.02)
    with pytest.raises(hetra.AbortedError, match="ZeroDivisionError"), compiled:
        compiled.run(numbers(0), stream=stream)


def test_the_failure_of_a_dropped_graphs_dropped_run_is_printed(monkeypatch):
    printed = []
    monkeypatch.setattr(sys, "unraisablehook", printed.append)
    graph = Graph()
    graph.call(lambda: 1 / 0)
    graph.compile().run()
    gc.collect()
    assert ["ZeroDivisionError" in str(each.exc_value) for each in printed] == [True]


def test_a_function_that_runs_its_own_graph_fails_rather_than_hangs():
    compiled = graph_of(lambda x, y: compiled(x, out=y), max_in_flight=1)
    with held(hetra.Stream()) as stream:
        run = compiled.run(numbers(), stream=stream)
    with pytest.raises(hetra.AbortedError, match="own function cannot run it"):
        run.result(TIMEOUT)


def test_leaving_with_finishes_the_runs_in_flight():
    stream, y = hetra.Stream(), np.zeros((2, 4), np.float32)
    with graph_of(np.negative) as compiled:
        stream.launch(time.sleep, 0.02)
        compiled.run(numbers(), out=y, stream=stream)
    assert np.array_equal(y, -numbers())


def test_a_keyboard_interrupt_in_an_inline_run_is_not_wrapped():
    def interrupt(x, y):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        graph_of(interrupt).run(numbers())


def test_transfers_that_do_not_meet_fail_compiling_on_every_rank():
    def run(group):
        graph = Graph(group)
        if group.rank == 0:
            graph.send(graph.input(4), 1, name="unheard")
        with pytest.raises((ValueError, hetra.MismatchError), match="unheard"):
            graph.compile()
        group.barrier()

    on_ranks(2, run)


def test_mistakes_are_named():
    graph, compiled, frozen = Graph(), graph_of(np.negative), numbers()
    frozen.flags.writeable = False
    x = graph.input(4, name="x")
    y = graph.copy(x, name="first")
    mistakes = {
        "'input 0' is another graph's": lambda: graph.copy(Graph().input(4)),
        "takes the graph's values": lambda: graph.all_reduce(numbers()),
        "out must be a Spec": lambda: graph.call(print, out=(2, 4)),
        "shape must be an integer, not float": lambda: graph.input((2, 0.5)),
        "max_in_flight must be an integer": lambda: graph.compile(y, max_in_flight=None),
        "convert must be callable": lambda: Graph(convert="numpy"),
        "fn must be callable": lambda: compiled.run(numbers()).add_done_callback(None),
        "before must be one of": lambda: graph.add_dependency(x, y),
        "outputs must be distinct values that nodes write": lambda: graph.compile(x),
        "max_in_flight is 0": lambda: graph.compile(y, max_in_flight=0),
        "takes 1 inputs, not 0": compiled,
        r"x is f32\[4\]": lambda: compiled(numbers()[0]),
        "out has 2 items": lambda: compiled(numbers(), out=[None, None]),
        "is written, but it is read-only": lambda: compiled(numbers(), out=frozen),
    }
    for words, mistake in mistakes.items():
        with pytest.raises((TypeError, ValueError), match=words):
            mistake()
    graph.add_dependency(graph.copy(y), y)
    with pytest.raises(ValueError, match=r"cycle.*first"):
        graph.compile(y)
    assert np.array_equal(compiled(frozen), -numbers())
