"""The shipped CUDA module, on the simulated driver of tests/cuda and with no driver at all."""

import itertools
import json
import re
import subprocess
from pathlib import Path

import mpi_jobs as mpi
import pytest

ROOT = Path(__file__).resolve().parents[2]
MISUSE = "simulated driver: misuse"
SOURCES = ROOT / "tests" / "cuda" / "scenarios"


def scenarios_of(table_name, file, area=None):
    """Read from the source, so that each is a test of its own even before anything is built."""
    table = re.search(
        rf"{table_name}_scenarios\[\] = {{(.*?)}};", (SOURCES / file).read_text(), re.S
    )
    return [f"{area or Path(file).stem}.{name}" for name in re.findall(r"CHECK\((\w+)\)", table[1])]


@pytest.fixture(scope="session")
def simulated(hetra, build):
    """Runs a program on the simulated driver. Other keywords are its SIMULATED_ settings."""
    for needed, source in [("cuda.so", "the CUDA toolkit"), ("cuda/nccl.so", "NCCL")]:
        if not (build / "hetra-modules" / needed).exists():
            pytest.fail(f"{needed} was not built: the tests need {source} (docs/gpus.md)", False)

    def run(*arguments, program=build / "hetra", env=(), misuses=False, **settings):
        variables = {f"SIMULATED_{name.upper()}": value for name, value in settings.items()}
        variables["LD_LIBRARY_PATH"] = build / "tests" / "cuda" / "simulated"
        result = hetra(*arguments, program=program, env={**variables, **dict(env)})
        assert misuses or MISUSE not in result.stdout + result.stderr, result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def play(simulated, build):
    """Plays a scenario, and gives its verdict: pass or skip."""

    def run(scenario, **settings):
        result = simulated(
            scenario, program=build / "tests" / "cuda" / "cuda_scenarios", **settings
        )
        assert result.returncode == 0, f"{settings}: {result.stdout}{result.stderr}"
        return result.stdout[:4]

    return run


# ---- Conformance


@pytest.mark.parametrize(("seed", "device"), [(1, "cuda:0"), (2, "cuda:1"), (3, "cuda:0")])
def test_the_conformance_suite_passes_with_no_skip(simulated, seed, device):
    result = simulated("check", "--device", device, seed=seed)
    *lines, summary = result.stdout.splitlines()
    assert [line for line in lines if not line.startswith("pass")] == []
    assert (
        summary == f"{len(simulated('check', '--list').stdout.split())} passed, 0 failed, 0 skipped"
    )


@pytest.mark.parametrize(
    ("kind", "check"),
    [("event", "copies.an_event_orders_two_streams"), ("value", "copies.host_to_device")],
)
def test_a_missing_wait_fails_a_check(simulated, kind, check):
    """A race can be won by luck, so the wrong bytes have a few seeds in which to show."""
    words = ["check", "--device", "cuda:0", "--only", check]
    said = (simulated(*words, drop_waits=kind, seed=seed).stdout for seed in range(10))
    assert any(line.startswith("fail") and "has bits" in line for line in said)


@pytest.mark.parametrize("scenario", scenarios_of("simulator", "simulator.c"))
def test_the_simulator_enforces_the_drivers_rules(play, scenario):
    assert play(scenario, misuses=True) == "pass"


# ---- Beside an engine


@pytest.mark.parametrize(
    "scenario",
    scenarios_of("engine", "engine.c")
    + scenarios_of("process", "processes.c")
    + scenarios_of("capture", "capture.c")
    + ["failures.repeated_work_leaks_nothing"]
    + ["failures.utilization_is_that_of_the_devices_own_bus"],
)
def test_scenario(play, scenario):
    assert [play(scenario, seed=seed) for seed in range(4)] == ["pass"] * 4


@pytest.mark.parametrize("scenario", scenarios_of("capture", "capture.c"))
def test_a_timeline_does_not_get_in_the_way_of_a_capture(play, scenario, tmp_path):
    assert play(scenario, env={"HETRA_TRACE": tmp_path / "trace.json"}) == "pass"


# ---- Failures


def count_passes(play, scenario, setting):
    """Fails the first call or piece of work, then the second, until there are no more."""
    verdicts = (play(scenario, seed=n, **setting(n)) for n in itertools.count(1))
    return len(list(itertools.takewhile(lambda verdict: verdict == "pass", verdicts)))


def test_each_call_may_be_refused(play):
    # The first four find the devices.
    scenario = "failures.a_refused_call_is_survived"
    assert count_passes(play, scenario, lambda n: {"fail": f"any:{n + 4}"}) > 50


def test_each_allocation_of_the_module_may_fail(simulated, refuse_in_turn):
    refused = refuse_in_turn(simulated, "cuda:0")
    assert len(refused) > 25
    assert {"malloc", "pthread_create"} <= set(refused)


def test_each_piece_of_work_may_fault(play):
    scenario = "failures.a_fault_sticks_and_leaves_no_one_waiting"
    assert count_passes(play, scenario, lambda n: {"fault": n}) == 7


def devices_of(result):
    assert result.returncode == 0, result.stderr
    return [device["device"] for device in json.loads(result.stdout)["devices"]]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"devices": 0}, "cuInit gave CUDA_ERROR_NO_DEVICE"),
        ({"fail": "cuInit:1"}, "cuInit gave CUDA_ERROR_OPERATING_SYSTEM"),
        ({"fail": "cuDeviceGet:2"}, "cuDeviceGet gave CUDA_ERROR_OPERATING_SYSTEM"),
    ],
)
def test_a_driver_fault_is_no_devices_and_a_reason(simulated, settings, reason):
    assert "cuda:0" not in devices_of(simulated("info", "--json", **settings))
    assert reason in simulated("info", **settings).stdout


@pytest.fixture(scope="session")
def no_driver(tmp_path_factory):
    """A libcuda.so.1 that cannot load, which hides a real one if the machine has it."""
    folder = tmp_path_factory.mktemp("no_driver")
    (folder / "libcuda.so.1").touch()
    return {"LD_LIBRARY_PATH": folder}


def test_with_no_driver_info_says_which_is_needed_and_the_cpu_works(simulated, no_driver):
    said = simulated("info", env=no_driver).stdout
    assert re.search(r"cuda.so: refused: .*libcuda.so.1.* driver .*\(version \d+ or later\)", said)
    assert simulated("check", "--device", "cpu:0", "--only", "norm", env=no_driver).returncode == 0
    assert "it needs an NVIDIA driver" in simulated("check", "-d", "cuda", env=no_driver).stderr


@pytest.mark.parametrize(("capability", "verdict"), [(75, "fail"), (86, "pass"), (120, "pass")])
def test_the_embedded_kernels_suit_every_card_from_ampere_on(simulated, capability, verdict):
    check = "streams.the_default_stream_keeps_order"
    said = simulated("check", "-d", "cuda:0", "--only", check, capability=capability).stdout
    assert said.startswith(verdict)
    if verdict == "fail":
        assert "HETRA_CUDA_ARCHITECTURES" in said
        assert "nothing here suits sm_75" in said, "the driver's log is missing"


def test_no_module_has_the_stub_on_its_run_path(simulated, build):
    for module in ("cuda.so", "cuda/nccl.so"):
        path = build / "hetra-modules" / module
        dynamic = subprocess.check_output(["readelf", "--dynamic", path], text=True)
        assert "[libcuda.so.1]" in dynamic
        assert "stubs" not in dynamic


# ---- Ranks


@pytest.fixture(scope="session")
def launch(simulated, build):
    """Plays a scenario on several ranks, and gives what rank 0 says of the way that they took."""

    def run(scenario, ranks, **settings):
        words = ["run", "-n", ranks, "--", build / "tests" / "cuda" / "cuda_scenarios", scenario]
        result = simulated(*words, devices=4, **settings)
        assert result.stdout.count("pass  ") == ranks, result.stdout + result.stderr
        return re.search(r"over (.*)", result.stderr)[1]

    return run


@pytest.mark.parametrize(
    "scenario", scenarios_of("rank", "ranks.c") + scenarios_of("card", "ranks.c", "cards")
)
def test_three_ranks(launch, scenario):
    asks_for_nccl = "nccl" in scenario or "different_calls" in scenario
    assert launch(scenario, 3, seed=5) == ("nccl" if asks_for_nccl else "cuda-ipc")


def test_processes_need_only_one_hardware_queue(launch):
    one = {"CUDA_DEVICE_MAX_CONNECTIONS": 1}
    assert launch("ranks.sums_are_right", 2, env=one) == "cuda-ipc"
    assert launch("cards.replays_and_plain_calls_can_be_mixed", 2, env=one) == "cuda-ipc"


def test_threads_that_share_a_hardware_queue_time_out_and_do_not_hang(simulated):
    words = ["check", "-d", "cuda:0", "--only", "ranks.two_threads_run_every_pattern"]
    said = (
        simulated(*words, env={"CUDA_DEVICE_MAX_CONNECTIONS": 1, "HETRA_TIMEOUT": seconds}).stdout
        for seconds in (1, 4, 12)  # on a busy machine, creating the group may time out first
    )
    assert any(
        re.match(r"fail .* reached its timeout of \d+ s waiting for rank", line) for line in said
    )


@pytest.mark.parametrize(
    ("scenario", "settings", "way"),
    [
        ("cards.sums_are_right_by_default", {"peer_access": "off"}, "nccl: .*PEER_ACCESS"),
        ("cards.replays_and_plain_calls_can_be_mixed", {"peer_access": "off"}, "nccl: "),
        ("cards.sums_are_right_by_default", {"peer_access": "broken"}, "nccl: "),
        ("ranks.sums_are_right", {"peer_access": "broken"}, "staged: .*invalid usage"),
        ("ranks.a_death_fails_the_others", {"fail": "cuIpcGetMemHandle:1"}, "staged: .*cuIpcGet"),
        (
            "cards.sums_are_right_by_default",
            {"peer_access": "off", "fail": "ncclCommInitRankConfig:1"},
            "staged: .*ncclCommInitRankConfig",
        ),
    ],
)
def test_a_workspace_falls_back_and_says_why(launch, scenario, settings, way):
    assert re.match(way, launch(scenario, 2, **settings))


@pytest.fixture(scope="session")
def fail_on_rank_0(simulated, build):
    def run(scenario, failure):
        script = f'[ "$RANK" = 0 ] && export SIMULATED_FAIL={failure}; exec "$@"'
        scenarios = build / "tests" / "cuda" / "cuda_scenarios"
        words = ["run", "-n", 2, "--", "sh", "-c", script, "sh", scenarios, scenario]
        return simulated(*words, peer_access="off", env={"HETRA_TIMEOUT": 12})

    return run


@pytest.mark.parametrize("call", ["ncclGetUniqueId", "ncclCommInitRankConfig"])
def test_all_fall_back_when_nccl_fails_to_start_on_one_rank(fail_on_rank_0, call):
    result = fail_on_rank_0("cards.sums_are_right_by_default", f"{call}:1")
    assert result.returncode == 0, result.stdout
    assert re.search(f"over staged: .*on rank 0, {call} gave", result.stderr)


def test_an_exchange_that_nccl_refuses_is_an_error_and_no_hang(fail_on_rank_0):
    # The first two check the transport with known data.
    result = fail_on_rank_0("cards.sums_are_right_over_nccl", "ncclGroupEnd:3")
    assert result.returncode == 1
    assert "ncclGroupEnd gave" in result.stdout


@pytest.mark.parametrize(
    "scenario", ["sums_are_right_by_default", "replays_and_plain_calls_can_be_mixed"]
)
def test_ranks_on_two_hosts_use_nccl(simulated, build, scenario):
    own_host = ["sh", "-c", 'HETRA_HOST=host$OMPI_COMM_WORLD_RANK exec "$@"', "sh"]
    mpirun = [mpi.DEPS / "openmpi" / "bin" / "mpirun", *mpi.FLAGS["openmpi"], "-n", 2]
    scenarios = [build / "tests" / "cuda" / "cuda_scenarios", f"cards.{scenario}"]
    program, *words = [*mpi.ISOLATE, *mpirun, *mpi.SPREAD, *own_host, *scenarios]
    result = simulated(*words, program=program, env=mpi.SETTINGS)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("pass  ") == 2
    assert "over nccl" in result.stderr


def test_the_example_feeds_an_all_reduce_from_its_own_kernel(simulated, build):
    result = simulated("run", "-n", 2, "--", build / "cuda-engine")
    assert result.returncode == 0, result.stderr
    sums = [3 + 1, 6, 9 - 1, 12]
    scale = (sum(value * value for value in sums) / 4 + 1e-6) ** -0.5
    expected = " ".join(f"{value * scale:.4f}" for value in sums)
    assert sorted(result.stdout.splitlines()) == [f"[{rank}] y = {expected}" for rank in range(2)]


# ---- make test-gpu


@pytest.fixture(scope="session")
def report(simulated, build):
    return lambda **settings: simulated(build, program=ROOT / "tools" / "test-gpu", **settings)


def test_the_report_covers_everything_and_times_no_simulation(report):
    result = report(seed=4)
    assert result.returncode == 0, result.stdout
    counts = re.findall(r"^(\d+) passed, (\d+) failed$", result.stdout, re.M)
    assert len(counts) == result.stdout.count("### ") - 1
    assert all(int(passed) > 0 and failed == "0" for passed, failed in counts)
    assert "skip  " not in result.stdout
    timings = result.stdout.split("ratio\n")[1].split("1 passed")[0].splitlines()
    assert len(timings) == 6
    assert all(line.endswith("a simulation is not timed") for line in timings)


def test_the_report_shows_failures(report):
    result = report(capability=75)
    assert result.returncode == 1
    assert "fail  capture.a_replay_works" in result.stdout
    assert "Sections with failures: 8" in result.stdout


def test_the_report_says_when_there_is_no_card(report, no_driver):
    for result, why in [
        (report(devices=0), "CUDA_ERROR_NO_DEVICE"),
        (report(env=no_driver), "it needs an NVIDIA driver"),
    ]:
        assert result.returncode == 1
        assert "there is no NVIDIA card" in result.stderr
        assert why in result.stderr
