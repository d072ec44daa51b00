"""Finishing queued work in multiprocessing's forked workers, which skip Python's exit handlers."""

import os
import sys

from hetra._core import _finish_queued_work

# multiprocessing runs its finalisers from the highest priority down. Queued work may need those of
# its own, such as the one that closes a queue.
_FIRST, _LAST = 1000, -1000


def _fail() -> None:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(1)


def _finish() -> None:
    ending = sys.exception()
    is_abnormal = (ending.code if isinstance(ending, SystemExit) else ending) not in (None, 0)
    if not _finish_queued_work(is_abnormal) and not is_abnormal:
        sys.modules["multiprocessing.util"].Finalize(None, _fail, exitpriority=_LAST)


def _enrol(_: object = None) -> None:
    import multiprocessing.util

    if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
        multiprocessing.util.Finalize(None, _finish, exitpriority=_FIRST)


def _enrol_once_started() -> None:
    """A new worker drops the finalisers that it has, and then calls these functions."""
    if util := sys.modules.get("multiprocessing.util"):
        util.register_after_fork(_enrol, _enrol)


def finish_work_in_workers() -> None:
    """Covers this process, if it is a worker or is becoming one, and all that it forks."""
    os.register_at_fork(after_in_child=_enrol_once_started)
    if "multiprocessing.util" in sys.modules:
        _enrol_once_started()
        _enrol()
