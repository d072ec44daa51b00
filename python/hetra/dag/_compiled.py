"""Compiled graphs and their runs."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from hetra import _core
from hetra._checks import require_callable
from hetra._core import Device, Future, Stream, Tensor
from hetra._errors import AbortedError, Error
from hetra.dag._futures import DAGOperationFuture

if TYPE_CHECKING:
    from hetra.dag._graph import Value

_REASON_LENGTH = 200


class Failures:
    """The last exceptions of a graph's functions. The library carries only their words."""

    def __init__(self, capacity: int) -> None:
        self._recent: deque[tuple[str, Exception]] = deque(maxlen=capacity)

    def guard(
        self, fn: Callable[..., object], convert: Callable[[Tensor], Any] | None
    ) -> Callable[[Stream, list[Tensor]], str | None]:
        """The function as the extension calls it."""

        def run(stream: Stream, tensors: list[Tensor]) -> str | None:
            try:
                with stream:
                    fn(*(map(convert, tensors) if convert else tensors))
            except Exception as error:
                reason = f"its function raised {error!a}"[:_REASON_LENGTH]
                self._recent.appendleft((reason, error))
                return reason
            return None

        return run

    def explain(self, error: AbortedError) -> None:
        message = str(error)
        causes = (cause for reason, cause in list(self._recent) if reason in message)
        error.__cause__ = next(causes, error.__cause__)


class Run(DAGOperationFuture[Any]):
    """A run of a graph. Its value is the graph's output, or a tuple unless there is just one.

    If a node's function raised, this raises AbortedError with that exception as its cause.
    """

    __module__ = "hetra.dag"

    def __init__(self, future: Future[Any], failures: Failures) -> None:
        self._future = future
        self._failures = failures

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
            return wait(argument)
        except AbortedError as error:
            self._failures.explain(error)
            raise


class CompiledGraph(_core.Graph):
    """What Graph.compile gives. Calling it runs it and waits; `with` tears it down."""

    __module__ = "hetra.dag"

    _device: Device
    _inputs: list[str]
    _outputs: tuple[Value, ...]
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
        outputs = self._complete(out, inputs[0] if inputs else None)
        names = self._inputs + [value.name for value in self._outputs]
        tensors = tuple(zip(names, inputs + outputs, strict=True))
        self._wait_for_room()
        value = outputs[0] if len(outputs) == 1 else outputs
        future = self._start(tensors, len(inputs), value, stream)
        self._latest.append(future)
        return Run(future, self._failures)

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        return self.run(*inputs, out=out).result()

    def teardown(self) -> None:
        """Lets go of its streams and memory. Does not wait, and runs in flight still finish."""
        self._close()
        self._latest.clear()

    def _wait_for_room(self) -> None:
        """Ctrl-C could not interrupt the library's own wait for it."""
        running = self._latest
        with suppress(IndexError):  # another thread may be here too
            while running and (running[0].done() or len(running) == running.maxlen):
                with suppress(Error, ValueError):  # that run's own to report
                    running[0].result()
                running.popleft()

    def _complete(self, out: Any, like: Any) -> tuple[Any, ...]:
        given: Sequence[Any] = out if isinstance(out, list | tuple) else [out]
        if out is None:
            given = [None] * len(self._outputs)
        if len(given) != len(self._outputs):
            raise ValueError(f"out has {len(given)} items, for {len(self._outputs)} outputs")
        return tuple(
            _core._empty_like(like, value.shape, value.dtype, self._device) if own is None else own
            for own, value in zip(given, self._outputs, strict=True)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.teardown()

    def __reduce__(self) -> str:
        raise TypeError("a compiled graph cannot be copied or pickled")
