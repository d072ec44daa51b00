"""hetra.comm: non-blocking messages and the exchange."""

import gc
import threading
import weakref

import numpy as np
import pytest
import torch
from ranks import TIMEOUT, QueueTransport, on_ranks, on_threads

import hetra
from hetra.comm import Group, Receipt

LARGE = 1 << 16  # elements of 4 bytes: more than is ever buffered


def send_to_all_then_receive(group):
    mine, theirs = np.full(LARGE, group.rank, np.int32), np.empty(LARGE, np.int32)
    peers = [(group.rank + step) % group.size for step in range(1, group.size)]
    sends = [group.send_async(mine, peer) for peer in peers]
    for peer in peers:
        group.receive(theirs, peer)
        assert (theirs == peer).all()
    assert [send.result() for send in sends] == [None] * len(peers)


def test_every_rank_may_send_to_every_other_before_any_receives():
    on_ranks(18, send_to_all_then_receive)


def test_messages_cross_a_transport_written_in_python_while_nobody_waits():
    transports = QueueTransport.connect(2)

    def run(rank):
        with Group.from_transport(transports[rank], host=str(rank), timeout=TIMEOUT) as group:
            data, finished = np.full(LARGE, rank, np.int32), threading.Event()
            future = group.send_async(data, 0) if rank else group.receive_async(data, 1)
            future.add_done_callback(lambda _: finished.set())
            assert finished.wait(TIMEOUT)
            assert future.done()
            assert (data == 1).all()

    on_threads(2, run)


@pytest.mark.parametrize("queued", [False, True])
def test_an_exchange_takes_any_number_of_messages(queued):
    def run(group):
        stream = hetra.Stream("cpu") if queued else None
        peer, tags = 1 - group.rank, range(20)
        outputs = [torch.zeros(LARGE) for _ in tags]
        group.exchange(
            [(torch.full([LARGE], tag + 100.0 * group.rank), peer, tag) for tag in tags],
            [(outputs[tag], peer if tag % 2 else None, tag) for tag in reversed(tags)],
            stream=stream,
        )
        if queued:
            stream.synchronize()
        assert all((outputs[tag] == tag + 100 * peer).all() for tag in tags)

    on_ranks(2, run)


def test_a_receipt_gives_the_sender_and_lets_the_message_be_shorter():
    def run(group):
        if group.rank == 1:
            return group.send(np.array([7, 8]), 0, tag=3)
        receipt, output = Receipt(), np.array([1, 2, 3])
        assert (receipt.source, receipt.count) == (None, None)
        assert group.receive_async(output, tag=3, receipt=receipt).result() is output
        return receipt.source, receipt.count, output.tolist()

    assert on_ranks(2, run)[0] == (1, 2, [7, 8, 3])


def test_a_pending_message_keeps_its_array_and_then_lets_it_go():
    with Group() as group:
        array = np.arange(LARGE, dtype=np.int32)
        alive = weakref.ref(array)
        group.send_async(array, 0)
        del array
        gc.collect()
        assert alive() is not None
        output = group.receive_async(np.empty(LARGE, np.int32), receipt=Receipt()).result()
        assert (output == np.arange(LARGE)).all()
        while alive() is not None:
            group.barrier()


def test_a_message_that_outlasts_its_own_timeout_names_its_peer_and_tag():
    group = Group(timeout=TIMEOUT)
    future = group.receive_async(np.empty(1), 0, tag=5, timeout=0.05)
    with pytest.raises(hetra.TimeoutError, match=r"0\.05 s in receive .* from rank 0 with tag 5"):
        future.result()


def test_bad_arguments_are_named_and_begin_nothing():
    with Group() as group:
        a, b = np.ones(4), np.zeros(4)
        for words, call in {
            "destination is 1": lambda: group.send_async(a, 1),
            "timeout is 0": lambda: group.receive_async(a, timeout=0),
            "receipt must be": lambda: group.receive_async(a, receipt=[]),
            "sends must be a list": lambda: group.exchange(a, []),
            "each of receives must be": lambda: group.exchange([(a, 0)], [b]),
            "destination must be": lambda: group.exchange([(a, None)], []),
            r"receives\[0\]: source is 4": lambda: group.exchange([(a, 0)], [(b, 4)]),
            "overlaps": lambda: group.exchange([(a, 0)], [(a, 0)]),
        }.items():
            with pytest.raises((TypeError, ValueError), match=words):
                call()
        group.exchange([], [])
        group.exchange([(a * 2, 0)], [(b, 0)])
        assert b.tolist() == [2] * 4
