"""A program that takes turns with another, and whose processes are all stopped between its own."""

import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

EXIT_SECONDS = 20


def family_of(ancestor: int) -> list[int]:
    """The process and all its descendants."""
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parents[int(path.parent.name)] = int(path.read_bytes().rpartition(b")")[2].split()[1])
    family = [ancestor]
    for member in family:
        family += [process for process, parent in parents.items() if parent == member]
    return family


class Contender:
    """Answers a line of input with a line of output. Idle workers poll, so they must not run."""

    def __init__(self, command: Sequence[object]) -> None:
        words = [str(word) for word in command]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(words, stdin=pipe, stdout=pipe, text=True, bufsize=1)

    def __enter__(self) -> "Contender":
        return self

    def __exit__(self, *_: object) -> None:
        self.signal(signal.SIGCONT)
        try:
            self.process.communicate(timeout=EXIT_SECONDS)
        finally:
            self.signal(signal.SIGKILL)
            self.process.wait()

    def signal(self, number: int) -> None:
        if self.process.poll() is None:
            for member in family_of(self.process.pid):
                with suppress(ProcessLookupError):
                    os.kill(member, number)

    @contextmanager
    def turn(self) -> Iterator[None]:
        self.signal(signal.SIGCONT)
        yield
        self.signal(signal.SIGSTOP)

    def read(self) -> str:
        assert self.process.stdout
        line: str = self.process.stdout.readline()
        if not line:
            raise subprocess.CalledProcessError(self.process.wait(), self.process.args)
        return line

    def ask(self, question: object) -> str:
        assert self.process.stdin
        with suppress(BrokenPipeError):  # reading tells how it ended
            self.process.stdin.write(f"{question}\n")
        return self.read()
