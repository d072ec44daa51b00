"""Benchmark programs print a JSON object on each line."""

import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

Row = dict[str, Any]


def rows_from(command: Sequence[str], variables: Mapping[str, str] | None = None) -> list[Row]:
    environment = {**os.environ, **(variables or {})}
    output = subprocess.check_output(
        command, env=environment, stdin=subprocess.DEVNULL, text=True, timeout=600
    )
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]
