"""Reads a timeline strictly, and fails unless its slices nest and its arrows pair up."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path


@dataclass(eq=False)
class Slice:
    process: int
    track: str
    category: str
    name: str
    arguments: dict
    start: Decimal
    end: Decimal | None = None  # None: the process ended first
    children: list["Slice"] = field(default_factory=list)

    def outline(self):
        """Its name, with the outlines of its children if it has any."""
        return (
            (self.name, [each.outline() for each in self.children]) if self.children else self.name
        )


def _unique(pairs):
    assert len(dict(pairs)) == len(pairs), f"a key is repeated in {pairs}"
    return dict(pairs)


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON")


def parse(content: bytes):
    text = content.decode("utf-8", "strict")
    return json.loads(text, parse_float=Decimal, parse_constant=_refuse, object_pairs_hook=_unique)


class Timeline:
    def __init__(self, path: Path):
        events = parse(path.read_bytes())
        labels = [event for event in events if event["ph"] == "M" and "args" in event]
        self.processes = {
            event["pid"]: event["args"]["name"]
            for event in labels
            if event["name"] == "process_name"
        }
        self._tracks = {
            (event["pid"], event["tid"]): event["args"]["name"]
            for event in labels
            if event["name"] == "thread_name"
        }
        self.slices, self.roots, self.arrows = [], [], []
        self.counters = defaultdict(list)
        self._open, self._tails, self._arrow_ids = defaultdict(list), {}, set()
        timed = [event for event in events if event["ph"] != "M"]
        for event in sorted(timed, key=lambda event: event["ts"]):
            assert event["pid"] in self.processes, f"{event} has no named process"
            self._add(event)
        assert not self._tails, "an arrow has no head"

    def _add(self, event):
        place = (event["pid"], event["tid"])
        stack, phase = self._open[place], event["ph"]
        assert stack or phase in "BC", f"{event} is outside any slice"
        if phase == "B":
            what = (event["cat"], event["name"], event.get("args", {}))
            begun = Slice(event["pid"], self._tracks[place], *what, event["ts"])
            (stack[-1].children if stack else self.roots).append(begun)
            self.slices.append(begun)
            stack.append(begun)
        elif phase == "E":
            stack[-1].end = event["ts"]
            stack.pop().arguments.update(event.get("args", {}))
        elif phase == "s":
            assert event["id"] not in self._arrow_ids, f"{event} reuses an id"
            self._arrow_ids.add(event["id"])
            self._tails[event["id"]] = stack[-1]
        elif phase == "f":
            self.arrows.append((self._tails.pop(event["id"]), stack[-1]))
        else:
            assert phase == "C", f"{event} is of an unknown kind"
            for key, value in event["args"].items():
                self.counters[f"{event['name']} {key}"].append(value)

    def named(self, name, process=None):
        found = [each for each in self.slices if each.name == name]
        return [each for each in found if process in (None, self.processes[each.process])]

    def outline(self, track):
        return [each.outline() for each in self.roots if each.track == track]

    def unfinished(self):
        return [each.name for each in self.slices if each.end is None]
