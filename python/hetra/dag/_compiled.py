"""Compiled graphs and their runs."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import get_ident
from typing import TYPE_CHECKING, Any, Self

from hetra import _core
from hetra._checks import is_normal_exit, require_callable
from hetra._core import Device, Future, Stream, Tensor
from hetra._errors import AbortedError, BusyError, Error
from hetra._immutable import hand_over, is_immutable
from hetra.dag._futures import DAGOperationFuture

if TYPE_CHECKING:
    from hetra.dag._graph import Value

_REASON_LENGTH = 200


def _check_returned(returned: object, given: Sequence[object], outputs: Sequence[Tensor]) -> None:
    """A function may return its outputs, as those with `out=` do. Anything else would be lost."""
    items = returned if isinstance(returned, list | tuple) else [returned]
    results = [item for item in items if item is not None]
    if not results or any(item is output for item in results for output in given):
        return
    if not any(_lies_in(item, output) for item in results for output in outputs):
        raise TypeError(
            f"it returned a value of type {type(results[0]).__name__}, which would be lost; "
            "write the result to the output argument, and return None"
        )


def _lies_in(item: object, output: Tensor) -> bool:
    try:
        offset = _core.from_dlpack(item).data_ptr() - output.data_ptr()
    except (TypeError, ValueError):
        return False
    dimensions = zip(output.shape, output.stride(), strict=True)
    width = output.nbytes // max(output.numel(), 1)
    reaches = [(size - 1) * stride * width for size, stride in dimensions]
    return sum(r for r in reaches if r < 0) <= offset <= sum(r for r in reaches if r > 0)


class Failures:
    """What has gone wrong in a graph's runs.

    It keeps the last exceptions of the functions, of which the library carries only the words, and
    the futures of runs that were dropped before anyone had waited for them.
    """

    def __init__(self, capacity: int) -> None:
        self._recent: deque[tuple[str, Exception]] = deque(maxlen=capacity)
        self.dropped: deque[Future[Any]] = deque()
        self.running_on: int | None = None  # the thread that is inside one of the functions

    def guard(
        self, fn: Callable[..., object], inputs: int, convert: Callable[[Tensor], Any] | None
    ) -> Callable[[Stream, list[Tensor]], str | None]:
        """The function as the extension calls it."""

        def run(stream: Stream, tensors: list[Tensor]) -> str | None:
            self.running_on = get_ident()
            try:
                with stream:
                    arguments = list(map(convert, tensors)) if convert else tensors
                    returned = fn(*arguments)
                    if returned is not None and len(tensors) > inputs:
                        _check_returned(returned, arguments[inputs:], tensors[inputs:])
            except Exception as error:
                reason = f"its function raised {error!a}"[:_REASON_LENGTH]
                self._recent.appendleft((reason, error))
                return reason
            finally:
                self.running_on = None
            return None

        return run

    def explain(self, error: AbortedError) -> None:
        message = str(error)
        causes = (cause for reason, cause in list(self._recent) if reason in message)
        error.__cause__ = next(causes, error.__cause__)

    def raise_dropped(self) -> None:
        """Raises the first failure of a dropped run that has finished."""
        with suppress(IndexError):  # another thread may be here too
            while self.dropped and self.dropped[0].done():
                try:
                    self.dropped.popleft().result()
                except (Error, ValueError) as error:
                    if isinstance(error, AbortedError):
                        self.explain(error)
                    error.add_note("It is the failure of an earlier run that nothing waited for.")
                    raise

    def __del__(self) -> None:
        for future in self.dropped:  # a callback's exception is printed
            future.add_done_callback(Future.result)


class Run(DAGOperationFuture[Any]):
    """A run of a graph. Its value is the graph's output, or a tuple unless there is just one.

    If a node's function raised, this raises AbortedError with that exception as its cause. The
    failure of a run that is dropped unasked is raised by the graph's next run, or as `with` ends.
    """

    __module__ = "hetra.dag"

    def __init__(
        self, future: Future[Any], failures: Failures, given: tuple[Any, ...], like: Any
    ) -> None:
        """`like` is an immutable array whose library gets the outputs that were not `given`."""
        self._given, self._like = given, like
        self._future = future
        self._failures = failures
        self._claimed = False  # whether its outcome has reached the caller or a stream

    def wait(self, stream: Stream | None = None) -> Any:
        """Makes the stream, or the current one, wait, and returns the value.

        On the CPU's default stream this blocks.
        """
        return self._explained(self._future.wait, stream)

    def result(self, timeout: float | None = None) -> Any:
        """Blocks until the run is over, for at most `timeout` seconds, and returns the value."""
        return self._explained(self._future.result, timeout)

    def done(self) -> bool:
        """Whether it is over, well or not."""
        return self._future.done()

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        """Calls fn(self) on the thread that ends the run, or now. fn must not run the graph."""
        require_callable(fn)
        self._future.add_done_callback(lambda _: fn(self))

    def _explained(self, wait: Callable[[Any], Any], argument: object) -> Any:
        try:
            outputs = wait(argument)
        except (Error, ValueError) as error:
            self._claimed |= self.done()
            if isinstance(error, AbortedError):
                self._failures.explain(error)
            raise
        self._claimed = True
        if self._like is not None:
            pairs = zip(outputs, self._given, strict=True)
            outputs = tuple(
                hand_over(made, self._like) if own is None else own for made, own in pairs
            )
        return outputs[0] if len(outputs) == 1 else outputs

    def __del__(self) -> None:
        if not self._claimed:
            self._failures.dropped.append(self._future)


class CompiledGraph(_core.Graph):
    """What Graph.compile gives. Calling it runs it and waits.

    Leaving `with` normally waits for the runs in flight. Either way it tears the graph down.
    """

    __module__ = "hetra.dag"

    _device: Device
    _inputs: list[str]
    _outputs: tuple[Value, ...]
    _parameters: tuple[tuple[str, Any], ...]  # the constants that required gradients, by name
    _failures: Failures
    _latest: deque[Future[Any]]  # as many as may be in flight

    def run(self, *inputs: Any, out: Any = None, stream: Stream | None = None) -> Run:
        """Starts a run after the work queued so far on the stream.

        `out` is the output, or a sequence of them. Those that are omitted or None are allocated, by
        the first input's library. Leave all of them alone until the run is over. This blocks while
        max_in_flight runs are unfinished, and for the whole run if the graph has no streams.
        """
        if len(inputs) != len(self._inputs):
            raise TypeError(f"the graph takes {len(self._inputs)} inputs, not {len(inputs)}")
        for name, parameter in self._parameters:
            _core._check_input(name, parameter)
        like, given = inputs[0] if inputs else None, self._list_outputs(out)
        outputs = tuple(
            _core._empty_like(like, value.shape, value.dtype, self._device) if own is None else own
            for own, value in zip(given, self._outputs, strict=True)
        )
        names = self._inputs + [value.name for value in self._outputs]
        tensors = tuple(zip(names, inputs + outputs, strict=True))
        if self._failures.running_on == get_ident():
            raise BusyError("a graph's own function cannot run it")
        self._wait_until_in_flight((self._latest.maxlen or 1) - 1)
        future = self._start(tensors, len(inputs), outputs, stream)
        self._latest.append(future)
        return Run(future, self._failures, given, like if is_immutable(like) else None)

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        return self.run(*inputs, out=out).result()

    def teardown(self) -> None:
        """Lets go of its streams and memory. Does not wait, and runs in flight still finish."""
        self._close()
        self._latest.clear()

    def _wait_until_in_flight(self, most: int) -> None:
        """Ctrl-C could not interrupt the library's own wait for room."""
        running = self._latest
        with suppress(IndexError):  # another thread may be here too
            while running and (running[0].done() or len(running) > most):
                with suppress(Error, ValueError):  # that run's own to report
                    running[0].result()
                running.popleft()
        self._failures.raise_dropped()

    def _list_outputs(self, out: Any) -> tuple[Any, ...]:
        given: Sequence[Any] = out if isinstance(out, list | tuple) else [out]
        if out is None:
            given = [None] * len(self._outputs)
        if len(given) != len(self._outputs):
            raise ValueError(f"out has {len(given)} items, for {len(self._outputs)} outputs")
        return tuple(given)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if is_normal_exit(error):
                self._wait_until_in_flight(0)
        finally:
            self.teardown()

    def __reduce__(self) -> str:
        raise TypeError("a compiled graph cannot be copied or pickled")
