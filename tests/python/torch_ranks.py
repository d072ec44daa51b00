"""Ranks that are processes, started as torchrun's are but forked from one that has PyTorch."""

import faulthandler
import multiprocessing
import os
import socket
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

import hetra.torch  # noqa: F401

TIMEOUT = 120

# PyTorch's present names for two calls, on the versions that have only the earlier ones.
if not hasattr(dist, "all_gather_single"):
    dist.all_gather_single = dist.all_gather_into_tensor
    dist.reduce_scatter_single = dist.reduce_scatter_tensor

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(
    ["pytest", "hetra.torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"]
)


def _run_rank(variables, backend, function, arguments, pipe):
    faulthandler.dump_traceback_later(TIMEOUT, exit=True)
    os.environ.update(variables)
    torch.set_num_threads(1)
    try:
        if backend:
            dist.init_process_group(backend, timeout=timedelta(seconds=TIMEOUT // 2))
        result = function(int(variables["RANK"]), *arguments)
        if dist.is_initialized():
            dist.destroy_process_group()
        pipe.send((None, result))
    except BaseException:
        pipe.send((traceback.format_exc(), None))


def on_processes(hosts, function, *arguments, backend="hetra"):
    """The results of function(rank, *arguments). `hosts` has a letter for each rank's host.

    With no backend the function initialises the default group. A rank that dies gives its status.
    """
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    job = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(len(hosts)),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
    }
    ranks = []
    for rank, host in enumerate(hosts):
        variables = {**job, "RANK": str(rank), "LOCAL_RANK": str(rank), "HETRA_HOST": host}
        ours, theirs = context.Pipe()
        process = context.Process(
            target=_run_rank, args=(variables, backend, function, arguments, theirs)
        )
        process.start()
        theirs.close()
        ranks.append((process, ours))
    outcomes = [_outcome(*rank) for rank in ranks]
    failures = [f"rank {rank}: {failure}" for rank, (failure, _) in enumerate(outcomes) if failure]
    assert not failures, "\n".join(failures)
    return [result for _, result in outcomes]


def _outcome(process, pipe):
    with pipe:
        try:
            outcome = pipe.recv()
        except EOFError:
            outcome = None
    process.join()
    return outcome or (None, f"exited with {process.exitcode}")


def on_each_rank(hosts, function, *arguments, backend="hetra"):
    """Runs a function that returns nothing, and that no rank may die in."""
    assert on_processes(hosts, function, *arguments, backend=backend) == [None] * len(hosts)
