"""The pipeline example, and the script that draws its timeline."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy
import pytest

DRAW = Path(__file__).parents[2] / "tools" / "draw_timeline.py"
SVG = "{http://www.w3.org/2000/svg}"
COMPUTING, TRANSFERRING, WAITING = "#8db8e8", "#d9601a", "#e4e4e4"
MODES = {"off": ["--no-overlap"], "on": []}


@pytest.fixture(scope="module")
def runs(hetra, build, tmp_path_factory):
    """For each mode, what the example printed and its trace."""
    found = {}
    for mode, flags in MODES.items():
        trace = tmp_path_factory.mktemp(mode) / "trace.json"
        result = hetra("run", "-n", 2, "--", build / "pipeline", *flags, env={"HETRA_TRACE": trace})
        assert result.returncode == 0, result.stderr
        found[mode] = (result.stdout, trace)
    return found


def draw(*arguments):
    command = [sys.executable, DRAW, *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=False)


def picture(*arguments):
    result = draw(*arguments)
    assert result.returncode == 0, result.stderr
    return ElementTree.fromstring(result.stdout)


def texts(svg):
    return [element.text for element in svg.iter(f"{SVG}text")]


def test_both_modes_give_the_sum_that_numpy_does(runs):
    state, numbers = 1, []
    for _ in range((2 * 256 + 4096) * 256):
        state = (state * 1664525 + 1013904223) % 2**32
        numbers.append((state >> 8) / 2**24 - 0.5)
    first, second, x = numpy.split(numpy.array(numbers).reshape(-1, 256), [256, 512])
    expected = ((x @ first).clip(0) @ second).clip(0).sum()
    off, on = (runs[mode][0].splitlines()[-1] for mode in MODES)
    assert off == on
    assert on.startswith("[1] the outputs equal a serial run's")
    assert float(on.split()[-1]) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("mode", "tracks"), [("off", ["main thread"]), ("on", ["compute", "transfers"])]
)
def test_only_overlap_gives_transfers_a_track_of_their_own(runs, mode, tracks):
    svg = picture(runs[mode][1])
    labels = [text for text in texts(svg) if text.startswith("rank")]
    assert labels == [f"rank {rank}, {track}" for rank in (0, 1) for track in tracks]
    fills = [rectangle.get("fill") for rectangle in svg.iter(f"{SVG}rect")]
    # Eight micro-batches on each rank, and the key.
    assert fills.count(COMPUTING) == fills.count(TRANSFERRING) == 2 * 8 + 1


@pytest.mark.parametrize(
    ("ranks", "flags", "message"),
    [(1, [], "needs 2 ranks, but has 1"), (3, [], "but has 3"), (2, ["--overlap"], "usage:")],
)
def test_the_example_refuses_what_it_cannot_run(hetra, build, ranks, flags, message):
    result = hetra("run", "-n", ranks, "--", build / "pipeline", *flags)
    assert result.returncode != 0
    assert message in result.stderr


def span(name, category, start_ms, end_ms):
    begin = {"ph": "B", "pid": 1, "tid": 1, "name": name, "cat": category, "ts": start_ms * 1000}
    return [begin, {"ph": "E", "pid": 1, "tid": 1, "ts": end_ms * 1000}]


def test_the_step_of_median_length_is_drawn_to_scale(tmp_path):
    name = 'a <"b"> & é'
    events = [
        *span("step", "range", 0, 500),
        *span("step", "range", 600, 610),
        *span("step", "range", 1000, 1100),
        *span("elsewhere", "range", 1, 400),
        *span(name + "\x01", "range", 1010, 1050),
        *span("send", "range", 1060, 1090),
        *span("send of f32[1]", "message", 1061, 1089),
        *span("wait for peer", "wait", 1065, 1085),
    ]
    (tmp_path / "trace").write_text(json.dumps(events))
    svg = picture(f"Title={tmp_path / 'trace'}")
    assert {"Title: 100 ms", name + " ", "send"} <= set(texts(svg))
    assert "elsewhere" not in texts(svg)

    ticks = {element.text: float(element.get("x")) for element in svg.iter(f"{SVG}text")}
    scale = (ticks["100 ms"] - ticks["0 ms"]) / 100
    for fill, start, length in [(COMPUTING, 10, 40), (TRANSFERRING, 60, 30), (WAITING, 65, 20)]:
        bar = svg.find(f"{SVG}rect[@fill='{fill}']")
        assert float(bar.get("x")) == pytest.approx(ticks["0 ms"] + start * scale, abs=0.1)
        assert float(bar.get("width")) == pytest.approx(length * scale, abs=0.1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        ('[{"ph":', "is not a HETRA_TRACE file"),
        ('{"a": 1}', "is not a HETRA_TRACE file"),
        ("[]", 'has no range named "step"'),
    ],
)
def test_a_bad_trace_is_named(tmp_path, content, message):
    path = tmp_path / "trace"
    if content:
        path.write_text(content)
    result = draw(path)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr
    assert str(path) in result.stderr
