"""Runs PyTorch's own distributed_test.py: python pytorch_suite.py BACKEND REPORT [TEST...]

REPORT gets each test's outcome as JSON. The ranks are forked, since spawning them for each test
would take half an hour.
"""

import importlib
import json
import multiprocessing
import os
import sys
import unittest
from pathlib import Path

backend, report, *chosen = sys.argv[1:]

# The file decides what to skip as it is imported, so every back end gets the tests that gloo does.
os.environ.update(BACKEND="gloo", WORLD_SIZE="3", INIT_METHOD=f"file://{report}.store")
os.environ.update(OMP_NUM_THREADS="1")
os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCHINDUCTOR_COMPILE_THREADS="1")
common = importlib.import_module("torch.testing._internal.common_distributed")
common.skip_if_small_worldsize = lambda test: test  # it asks for 8 ranks, and those tests need 3
suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")
importlib.import_module("torch._dynamo")  # which every DDP test would import again
hetra_torch = importlib.import_module("hetra.torch")


class TreatedAsGloo(str):
    """Some tests choose what to run by comparing the name with gloo's."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (backend, "gloo")


suite.BACKEND = TreatedAsGloo(backend)
suite.PROFILING_SUPPORTED_BACKENDS.append(backend)
suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append(backend)
is_hetra = backend == "hetra" or "HETRA_REPLACE" in os.environ


class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)

    def run_test(self, *arguments):
        assert isinstance(suite.dist.group.WORLD, hetra_torch.ProcessGroup) == is_hetra
        super().run_test(*arguments)


def needs_a_gpu(test):
    """Its decorators would say so too, but only after three ranks had formed a group."""
    while hasattr(test, "__wrapped__"):
        if test.__code__.co_qualname.startswith(("skip_if_no_gpu.", "skip_if_lt_x_gpu.")):
            return True
        test = test.__wrapped__
    return False


def outcome(name):
    if needs_a_gpu(getattr(Tests, name)):
        return "skipped"
    result = unittest.TestResult()
    unittest.TestSuite([Tests(name)]).run(result)
    faults = [text for _, text in result.errors + result.failures]
    return "\n".join(faults) or ("skipped" if result.skipped else "passed")


names = chosen or unittest.defaultTestLoader.getTestCaseNames(Tests)
Path(report).write_text(json.dumps({name: outcome(name) for name in names}))
