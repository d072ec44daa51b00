"""The layering check finds what it is there to find."""

import runpy
import subprocess
from pathlib import Path

import pytest

violations = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "check_layers.py"))[
    "violations"
]


@pytest.mark.parametrize(
    ("folder", "symbol", "complaint"),
    [
        ("src/comm", "in_memory", None),
        ("src/runtime", "in_memory", "runtime may not use memory"),
        ("backends/cpu", "in_memory", "cpu may not use memory"),
        ("backends/cpu", "exported", None),
        ("src/ops", "in_cpu", "ops may not use cpu"),
        ("src/comm/sync", "in_net", None),
        ("src/comm", "in_net", None),
        ("src/comm/shm", "in_net", "comm/shm may not use comm/net"),
        ("src/base/os", "in_util", "base/os may not use base/util"),
        ("src/comm/new", "in_net", "comm/new is not among the layers"),
        ("src/base/os", "getpid", None),
        ("src/comm", "getpid", "only base talks to the system"),
    ],
)
def test_a_use_is_judged_by_the_two_layers(tmp_path, folder, symbol, complaint):
    sources = {
        "src/memory/a.c": "int in_memory(void) { return 0; } int exported(void) { return 0; }",
        "src/comm/net/a.c": "int in_net(void) { return 0; }",
        "src/base/util/a.c": "int in_util(void) { return 0; }",
        "backends/cpu/a.c": "int in_cpu(void) { return 0; }",
        f"{folder}/user.c": f"int {symbol}(void); int user(void) {{ return {symbol}(); }}",
    }
    for name, text in sources.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        subprocess.run(["cc", "-c", name, "-o", f"{name}.o"], cwd=tmp_path, check=True)
    found = violations(tmp_path, tmp_path, {"exported"})
    assert [complaint in line for line in found] == ([True] if complaint else [])
