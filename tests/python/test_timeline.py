"""HETRA_TRACE: what tests/timeline/scenarios.c draws, and what becomes of the file."""

import os
import random
import signal
import subprocess
import time
import uuid

import pytest
from timeline import Timeline, parse

MANY = 'many "ranges"'
REDUCE = "all-reduce of f32[1, 32] (pattern 0, one-shot)"


@pytest.fixture
def scenarios(build):
    return build / "tests" / "timeline_scenarios"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "timeline.json"


@pytest.fixture
def play(hetra, scenarios, path):
    """Plays a scenario, alone or on so many ranks, and reads its timeline."""

    def run(*words, ranks=0):
        command = ("run", "-n", ranks, "--", scenarios, *words) if ranks else words
        alone = {} if ranks else {"program": scenarios}
        result = hetra(*command, env={"HETRA_TRACE": path}, **alone)
        assert (result.returncode, result.stderr) == (0, "")
        timeline = Timeline(path)
        assert timeline.unfinished() == []
        return timeline

    return run


def start(scenarios, path, *words, **variables):
    return subprocess.Popen(
        [scenarios, *words], env={**os.environ, "HETRA_TRACE": path, **variables}
    )


# ---- What is drawn


def test_ranges_nest_and_misuse_cannot_unbalance_them(play):
    timeline = play("ranges")
    inner = ("inner", [("host function", ["left open"])])
    assert timeline.outline("main thread") == [("outer", [inner, "second"])]
    assert timeline.outline("short-lived") == ["left open"]


def test_names_stay_text(play):
    names = {
        b'a "quoted" \\ name"},{': 'a "quoted" \\ name"},{',
        bytes(range(1, 32)) + b"\x7f": "".join(map(chr, [*range(1, 32), 127])),
        "größe 注意 🚀\u2028\U0010ffff".encode(): "größe 注意 🚀\u2028\U0010ffff",
        b"": "",
        b"\xff.\x80.\xe6\xb3": "\ufffd.\ufffd.\ufffd\ufffd",
        b"\xc0\xaf \xe0\x80\xaf": "\ufffd" * 2 + " " + "\ufffd" * 3,  # overlong
        b"\xed\xa0\x80 \xf4\x90\x80\x80": "\ufffd" * 3 + " " + "\ufffd" * 4,  # not characters
        b"x" * 5000: "x" * 510,
        "🚀".encode() * 500: "🚀" * 127,
        b"xyz" + "🚀".encode() * 500: "xyz" + "🚀" * 126,
        b"x" + b'"' * 500: "x" + '"' * 254,
        b"\n" * 500: "\n" * 255,
        b"\x01" * 500: "\x01" * 85,
    }
    timeline = play("names", *map(os.fsdecode, names))
    expected = [*names.values(), "unnamed"]
    assert timeline.outline("main thread") == [*expected, "wait for stream"]
    assert timeline.outline(expected[0]) == expected


def test_work_is_on_its_streams_track_and_a_failure_shows_its_message(play):
    timeline = play("work")
    inside = ["copy", ("host function", ["inside"]), "host function", "finish", "host function"]
    assert timeline.outline("compute") == [("step", inside)]
    assert timeline.outline("main thread") == ["wait for stream", "copy"]
    assert [each.arguments for each in timeline.named("copy")] == [{"elements": 6}] * 2
    errors = [each.arguments.get("error") for each in timeline.named("host function")]
    assert errors == [None, None, 'out of "luck"']


def test_an_arrow_leads_to_each_wait_from_the_version_that_it_waited_for(play):
    timeline = play("events")
    records = timeline.named("record event")
    assert [each.track for each in records] == ["producer"] * 2
    arrows = sorted((records.index(tail), head.track) for tail, head in timeline.arrows)
    assert arrows == [(0, "early"), (0, "main thread"), (1, "late"), (1, "main thread")]
    wait = ("wait for event", ["event reached"])
    assert timeline.outline("main thread") == [wait, ("host function", ["after"]), wait]
    held_up = [each for each in timeline.named("wait for event") if each.start < records[0].start]
    assert {each.track for each in held_up} >= {"early", "main thread"}
    assert all(each.end > records[0].start for each in held_up)


def test_a_wait_of_the_inline_stream_shows_the_failure_that_it_met(play):
    timeline = play("inherited_failure")
    assert timeline.outline("main thread") == ["wait for stream", ("host function", ["carried on"])]
    assert timeline.named("wait for stream")[0].arguments == {"error": "upstream"}


def test_counters_follow_allocated_and_reserved_bytes(play):
    assert play("memory").counters == {
        "cpu:0 allocated bytes": [1024, 5120, 4096, 0, 0],
        "cpu:0 reserved bytes": [2 << 20] * 4 + [0],
    }


# ---- Ranks


def check_late_rank(timeline):
    assert sorted(timeline.processes.values()) == ["rank 0", "rank 1"]
    [early], [late] = (timeline.named("barrier", f"rank {rank}") for rank in (0, 1))
    [wait] = early.children
    assert (early.category, wait.category, wait.name) == ("collective", "wait", "wait for peers")
    assert wait.start < late.start < wait.end
    for rank in (0, 1):
        [reduction] = timeline.named(REDUCE, f"rank {rank}")
        assert reduction.arguments == {"call": 3, "rank": rank, "ranks": 2}


def test_ranks_share_a_clock_and_waiting_is_shown_apart_though_they_call_exit_directly(play):
    before = time.monotonic_ns() // 1000
    timeline = play("late_rank", ranks=2)
    check_late_rank(timeline)
    assert all(before < each.start < time.monotonic_ns() // 1000 for each in timeline.slices)


def test_ranks_of_any_launcher_share_the_file_and_a_rerun_replaces_it(scenarios, path):
    job = {"WORLD_SIZE": "2", "MASTER_PORT": "29500", "TORCHELASTIC_RUN_ID": uuid.uuid4().hex}
    for _ in range(2):
        ranks = [start(scenarios, path, "late_rank", RANK=str(rank), **job) for rank in (0, 1)]
        assert [rank.wait() for rank in ranks] == [0, 0]
        check_late_rank(Timeline(path))


def test_a_receive_shows_its_wait_for_the_sender(play):
    timeline = play("late_sender", ranks=2)
    [send] = timeline.named("send of f32[1, 4] to rank 0", "rank 1")
    [receive] = timeline.named("receive of f32[1, 4] from rank 1", "rank 0")
    assert {(each.track, each.category) for each in (send, receive)} == {("transfers", "message")}
    assert send.arguments["tag"] == receive.arguments["tag"] == 5
    wait = receive.children[0]
    assert wait.name == "wait for peer"
    assert wait.start < send.start < wait.end


def test_ranks_that_are_threads_name_their_tracks(play):
    timeline = play("thread_ranks", uuid.uuid4().hex)
    assert list(timeline.processes.values()) == ["timeline_scenarios"]
    found = {each.track: each.arguments["rank"] for each in timeline.named(REDUCE)}
    assert found == {"rank 0": 0, "rank 1": 1}


def test_the_launcher_keeps_one_file_for_processes_that_never_overlap(hetra, scenarios, path):
    path.write_text("an earlier run " * 1000)
    twice = ("sh", "-c", 'cd / && "$0" one_range first && "$0" one_range second', scenarios)
    relative = {"HETRA_TRACE": path.name}
    result = hetra("run", "-n", 2, "--", *twice, env=relative, under=("env", "-C", path.parent))
    assert (result.returncode, result.stderr) == (0, "")
    timeline = Timeline(path)
    found = sorted((timeline.processes[each.process], each.name) for each in timeline.slices)
    assert found == [(f"rank {rank}", name) for rank in (0, 1) for name in ("first", "second")]


def test_a_killed_rank_leaves_what_it_was_doing(hetra, scenarios, path):
    command = ("run", "-n", 2, "--grace", 60, "--", scenarios, "killed_rank")
    assert hetra(*command, env={"HETRA_TRACE": path}).returncode == 128 + signal.SIGKILL
    timeline = Timeline(path)
    assert timeline.unfinished() == ["doomed"]
    assert len(timeline.named(REDUCE)) == 2
    [barrier] = timeline.named("barrier", "rank 0")
    assert "rank 1" in barrier.arguments["error"]


def test_a_forked_child_adds_only_its_own_events(play):
    timeline = play("forks")
    [parent], [child] = timeline.named("parent"), timeline.named("child")
    assert [each.process for each in timeline.named("around the fork")] == [parent.process]
    many = [each.process for each in timeline.named(MANY)]
    assert many.count(parent.process) == many.count(child.process) == len(many) / 2 == 3000


# ---- The file


def test_nothing_is_lost_when_many_write_at_once_and_no_line_crosses_a_page(play, path):
    assert [each.outline() for each in play("flood", 3000, ranks=3).roots] == [MANY] * 18000
    content = path.read_bytes()
    for cut in range(4096, len(content), 4096):
        assert content[cut - 4096 : cut].rstrip(b" ").endswith(b"}\n")


def test_memory_does_not_grow_with_the_timeline(hetra, scenarios, path):
    result = hetra("flood", 100_000, program=scenarios, env={"HETRA_TRACE": path})
    assert path.stat().st_size > 24 << 20
    assert int(result.stdout) * os.sysconf("SC_PAGESIZE") < 12 << 20
    path.unlink()


def test_a_kill_at_any_moment_costs_at_most_the_closing_bracket(scenarios, path):
    for size in random.Random(1).sample(range(1, 300_000), 15):
        path.write_bytes(b"")
        process = start(scenarios, path, "flood", "-1")
        while path.stat().st_size < size and process.poll() is None:
            continue
        process.kill()
        assert process.wait() == -signal.SIGKILL
        assert parse(path.read_bytes().removesuffix(b"]") + b"]")


def test_the_next_writer_mends_a_file_that_was_cut_short(hetra, scenarios, path):
    script = '"$0" flood 100 && truncate -s 8192 "$HETRA_TRACE" && "$0" one_range later'
    result = hetra("run", "-n", 1, "--", "sh", "-c", script, scenarios, env={"HETRA_TRACE": path})
    assert result.returncode == 0
    assert {each.name for each in Timeline(path).slices} == {MANY, "later"}


def test_without_the_variable_nothing_is_recorded(hetra, scenarios):
    result = hetra("one_range", "x", program=scenarios, env={"HETRA_TRACE": ""})
    assert (result.returncode, result.stdout, result.stderr) == (0, "off\n", "")


@pytest.mark.parametrize(
    ("name", "reason"),
    [("absent/file", "No such file"), (".", "Is a directory"), ("pipe", "not a regular file")],
)
def test_an_unwritable_path_warns_once_and_the_job_goes_on(
    hetra, scenarios, tmp_path, name, reason
):
    os.mkfifo(tmp_path / "pipe")
    env = {"HETRA_TRACE": tmp_path / name}
    alone = hetra("one_range", "x", program=scenarios, env=env)
    job = hetra("run", "-n", 2, "--", scenarios, "one_range", "x", env=env)
    for result, ranks in ((alone, 1), (job, 2)):
        assert (result.returncode, result.stdout.count("off")) == (0, ranks)
        [warning] = result.stderr.splitlines()
        assert f"HETRA_TRACE={tmp_path / name}" in warning
        assert reason in warning


def test_running_out_of_room_warns_once_and_leaves_the_file_whole(hetra, scenarios, path):
    limit = ("prlimit", "--fsize=200001")
    result = hetra("flood", 5000, program=scenarios, env={"HETRA_TRACE": path}, under=limit)
    [warning] = result.stderr.splitlines()
    assert result.returncode == 0
    assert "no room" in warning
    assert 0 < len(Timeline(path).slices) < 10000


def test_a_reused_descriptor_is_not_written_to(hetra, scenarios, path, tmp_path):
    own = tmp_path / "own"
    own.write_text("the program's")
    result = hetra("closes_descriptors", own, program=scenarios, env={"HETRA_TRACE": path})
    assert (result.returncode, own.read_text()) == (0, "the program's")
    assert "no longer has it open" in result.stderr
