"""Transports written in Python: how a group's ranks reach those on other hosts."""

import abc
import atexit
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from hetra._core import Transfer, _finish_queued_work

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_CLOSING_SECONDS = 1.0

_Job = tuple[Callable[[], "ReadableBuffer | None"], Transfer]
_Pipe = tuple[threading.Thread, "queue.SimpleQueue[_Job | None]"]


class Transport(Protocol):
    """Moves bytes between ranks. No method may wait for a peer or use a group.

    The nth send to a peer with a tag, 0 or 1, matches that peer's nth receive, and has the same
    size. For each peer and tag, at most one send and one receive are in progress. A method
    `progress()`, if there is one, is called over and over during a wait.
    """

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def send(self, peer: int, tag: int, data: bytearray, transfer: Transfer, /) -> None:
        """Starts a send, to be ended by transfer.finish() or transfer.fail(reason)."""

    def receive(self, peer: int, tag: int, size: int, transfer: Transfer, /) -> None:
        """Starts a receive, to be ended by transfer.finish(data) or transfer.fail(reason)."""

    def close(self) -> None:
        """The last call, once the group and all that were made from it are gone."""


class ThreadedTransport(abc.ABC):
    """A Transport made of blocking calls, with a thread for each peer, tag and direction."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self._senders: dict[tuple[int, int], _Pipe] = {}
        self._receivers: dict[tuple[int, int], _Pipe] = {}
        self._process = os.getpid()
        self._closed = False
        atexit.register(self.close)
        atexit.unregister(_finish_queued_work)
        atexit.register(_finish_queued_work)  # the newest runs first

    @abc.abstractmethod
    def send_bytes(self, peer: int, tag: int, data: bytearray) -> None:
        """Sends, and may wait for the receive. An exception means that the peer is lost."""

    @abc.abstractmethod
    def receive_bytes(self, peer: int, tag: int, size: int) -> "ReadableBuffer":
        """Waits for `size` bytes, with no timeout. An exception means that the peer is lost."""

    @abc.abstractmethod
    def disconnect(self) -> None:
        """Makes the calls that are still waiting return or raise."""

    def send(self, peer: int, tag: int, data: bytearray, transfer: Transfer, /) -> None:
        self._post(self._senders, peer, tag, (lambda: self.send_bytes(peer, tag, data), transfer))

    def receive(self, peer: int, tag: int, size: int, transfer: Transfer, /) -> None:
        job = (lambda: self.receive_bytes(peer, tag, size), transfer)
        self._post(self._receivers, peer, tag, job)

    def close(self) -> None:
        """Gives the last sends a moment, disconnects, and lets the threads end."""
        if self._closed or self._process != os.getpid():
            return
        self._closed = True
        atexit.unregister(self.close)
        _stop(self._senders)
        self.disconnect()
        _stop(self._senders)
        _stop(self._receivers)

    def _post(self, pipes: dict[tuple[int, int], _Pipe], peer: int, tag: int, job: _Job) -> None:
        if self._closed:
            job[1].fail("the transport has been closed")
            return
        if (peer, tag) not in pipes:
            jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
            thread = threading.Thread(target=_serve, args=[jobs], name="hetra-pipe", daemon=True)
            thread.start()
            pipes[peer, tag] = thread, jobs
        pipes[peer, tag][1].put(job)


def _serve(jobs: "queue.SimpleQueue[_Job | None]") -> None:
    for move, transfer in iter(jobs.get, None):
        try:
            transfer.finish(move())
        except Exception as error:
            transfer.fail(ascii(error))


def _stop(pipes: dict[tuple[int, int], _Pipe]) -> None:
    deadline = time.monotonic() + _CLOSING_SECONDS
    running = list(pipes.values())
    for _, jobs in running:
        jobs.put(None)
    for thread, _ in running:
        if thread is not threading.current_thread():
            thread.join(max(0, deadline - time.monotonic()))
