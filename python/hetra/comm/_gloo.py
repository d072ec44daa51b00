"""A transport over gloo's TCP connections, for PyTorch jobs that span hosts."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hetra.comm._transport import ThreadedTransport

_CONNECTING = timedelta(minutes=1)  # the ranks have just met
_FOREVER = timedelta(days=36500)
_UNUSED_TAG = 2


class GlooTransport(ThreadedTransport):
    """Connects to the other ranks through a store, under a prefix that nothing else uses."""

    def __init__(self, store: Any, prefix: str, rank: int, size: int) -> None:
        self._gloo = dist.ProcessGroupGloo(dist.PrefixStore(prefix, store), rank, size, _CONNECTING)
        super().__init__(rank, size)

    def send_bytes(self, peer: int, tag: int, data: bytearray) -> None:
        self._gloo.send([torch.frombuffer(data, dtype=torch.uint8)], peer, tag).wait(_FOREVER)

    def receive_bytes(self, peer: int, tag: int, size: int) -> bytearray:
        data = bytearray(size)
        self._gloo.recv([torch.frombuffer(data, dtype=torch.uint8)], peer, tag).wait(_FOREVER)
        return data

    def disconnect(self) -> None:
        # gloo cannot cancel a wait, but one that times out closes all of its connections. That
        # takes a peer that is still connected.
        nothing = torch.frombuffer(bytearray(1), dtype=torch.uint8)
        for peer in range(self.size):
            if peer != self.rank:
                with suppress(RuntimeError):
                    self._gloo.recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
