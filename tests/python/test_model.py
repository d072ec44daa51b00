"""spin checks the channel's protocol in tests/model, and finds each bug that is planted there."""

import re
from pathlib import Path

import pytest
from commands import run

MODEL = Path(__file__).parents[1] / "model"

# Each bug, and the property that it breaks.
BUGS = {
    "ONE_SLOT": "reads_what_was_posted",
    "POSTS_BEFORE_FILLING": "reads_what_was_posted",
    "ONE_FLAG": "flags_stay_until_seen",
    "POSTS_WITHOUT_FENCE": "sleepers_wake_for_a_step",
    "NO_LOOK_BEFORE_SLEEP": "sleepers_wake_for_a_step",
    "FUTEX_IGNORES_WORD": "sleepers_wake_for_a_step",
    "WAKES_ONE": "sleepers_wake_for_a_step",
    "LEAVES_WITHOUT_FENCE": "sleepers_wake_for_trouble",
    "LEAVES_QUIETLY": "sleepers_wake_for_trouble",
    "FAILS_QUIETLY": "sleepers_wake_for_trouble",
    "IGNORES_DEATHS": "notices_trouble",
    "NO_LOOK_BEFORE_BLAME": "blames_a_rank_at_fault",
    "CLAIMS_BEFORE_RECORDING": "blames_a_rank_at_fault",
    "LAST_FAILURE_WINS": "agrees_on_the_failure",
}


def verify(folder, macros, optimisation="-O0"):
    """The verifier's report."""
    run("spin", *(f"-D{macro}" for macro in macros), "-a", MODEL / "channel.pml", cwd=folder)
    run("cc", optimisation, "-w", "-DSAFETY", "-DNOFAIR", "pan.c", "-o", "pan", cwd=folder)
    return run("./pan", "-w22", cwd=folder)


@pytest.mark.parametrize(("ranks", "steps", "faults"), [(3, 3, 1), (3, 1, 2), (2, 4, 2)])
def test_every_interleaving_keeps_the_properties(tmp_path, ranks, steps, faults):
    report = verify(tmp_path, [f"RANKS={ranks}", f"STEPS={steps}", f"FAULTS={faults}"], "-O1")
    assert "errors: 0" in report, report
    assert not re.search("not completed|too small|out of memory", report), report


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_breaks_its_property(tmp_path, bug):
    # With no faults, nothing but the bug can keep a step from ending.
    faults = int(BUGS[bug] != "sleepers_wake_for_a_step")
    report = verify(tmp_path, [f"BUG_{bug}", f"FAULTS={faults}"])
    assert re.findall(r"assertion violated (\w+)", report) == [BUGS[bug]], report


def test_each_bug_is_tried_and_each_property_can_fail():
    text = "".join(path.read_text() for path in MODEL.glob("*.pml"))
    assert set(re.findall(r"BUG_(\w+)", text)) == set(BUGS)
    assert set(re.findall(r"CHECK\((\w+)", text)) - {"property"} == set(BUGS.values())
