"""Draws HETRA_TRACE files as an SVG, one panel for each and all on one scale.

A panel shows the named ranges, such as a graph's nodes, within one occurrence of an outer range:
the one of median length. Inside them, time spent waiting is drawn apart.
"""

import argparse
import json
import math
import sys
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

WIDTH, LEFT, RIGHT = 960, 150, 24
ROW, BAR, CHARACTER = 26, 20, 6.5
COLOURS = {"computing": "#8db8e8", "transferring": "#d9601a", "waiting": "#e4e4e4"}

Track = tuple[str, str]  # the names of its process and of its thread or stream


class TraceError(Exception):
    pass


@dataclass
class Slice:
    track: Track
    name: str
    category: str
    start: float  # in milliseconds
    end: float
    parent: "Slice | None"

    def is_inside(self, other: "Slice") -> bool:
        return self.parent is other or (self.parent is not None and self.parent.is_inside(other))


@dataclass
class Panel:
    title: str
    start: float
    end: float
    bars: list[tuple[Slice, list[Slice]]]  # each range, and everything inside it


def slices_of(events: list[dict[str, Any]]) -> list[Slice]:
    """Those that ended, in the order of their beginning."""
    names = {
        (event["name"], event["pid"], event["tid"]): event["args"]["name"]
        for event in events
        if event["ph"] == "M" and "args" in event
    }
    slices = []
    stacks: dict[tuple[int, int], list[Slice]] = {}
    for event in sorted((e for e in events if e["ph"] in ("B", "E")), key=lambda e: e["ts"]):
        process, thread, time = event["pid"], event["tid"], event["ts"] / 1000
        stack = stacks.setdefault((process, thread), [])
        if event["ph"] == "B":
            track = (
                names.get(("process_name", process, process), str(process)),
                names.get(("thread_name", process, thread), str(thread)),
            )
            parent = stack[-1] if stack else None
            stack.append(Slice(track, event["name"], event["cat"], time, math.inf, parent))
            slices.append(stack[-1])
        elif stack:
            stack.pop().end = time
    return [each for each in slices if each.end < math.inf]


def read_panel(title: str, path: Path, outer: str) -> Panel:
    try:
        slices = slices_of(json.loads(path.read_text(encoding="utf-8")))
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise TraceError(f"{path} is not a HETRA_TRACE file ({error})") from error
    ranges = [each for each in slices if each.category == "range"]
    occurrences: dict[Track, list[Slice]] = {}
    for each in ranges:
        if each.name == outer:
            occurrences.setdefault(each.track, []).append(each)
    if not occurrences:
        raise TraceError(f'{path} has no range named "{outer}"')

    # One rank's nth goes with the others' nth.
    together = sorted(
        zip(*occurrences.values(), strict=False),
        key=lambda nth: max(each.end for each in nth) - min(each.start for each in nth),
    )
    chosen = together[len(together) // 2]
    start, end = min(each.start for each in chosen), max(each.end for each in chosen)
    shown = [each for each in slices if start <= each.start and each.end <= end]
    bars = [
        (each, [inner for inner in shown if inner.is_inside(each)])
        for each in shown
        if each.category == "range" and each.name != outer
    ]
    return Panel(title, start, end, bars)


def text(x: float, y: float, words: str, style: str = "") -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in words)
    return f'<text x="{x:.1f}" y="{y:.1f}"{style and " " + style}>{escape(printable)}</text>'


def box(x: float, y: float, width: float, style: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{max(width, 0.6):.1f}" height="{BAR}" {style}/>'


def fill(kind: str) -> str:
    return f'fill="{COLOURS[kind]}"'


def draw_bar(bar: Slice, inside: list[Slice], origin: float, scale: float, y: int) -> list[str]:
    def span(start: float, end: float, style: str) -> str:
        return box(LEFT + (start - origin) * scale, y, (end - start) * scale, style)

    transfers = any(each.category in ("message", "collective") for each in inside)
    shapes = [span(bar.start, bar.end, fill("transferring" if transfers else "computing"))]
    # A wait too short to see counts as part of the work around it.
    shapes += [
        span(each.start, each.end, fill("waiting"))
        for each in inside
        if each.category == "wait" and (each.end - each.start) * scale >= 0.6
    ]
    shapes.append(span(bar.start, bar.end, 'fill="none" stroke="#444" stroke-width="0.5"'))
    # The whole name if it fits, or else its last word.
    for label in (bar.name, bar.name.rpartition(" ")[2]):
        if len(label) * CHARACTER + 2 <= (bar.end - bar.start) * scale:
            middle = LEFT + ((bar.start + bar.end) / 2 - origin) * scale
            return [*shapes, text(middle, y + 14, label, 'text-anchor="middle"')]
    return shapes


def draw_axis(longest: float, scale: float, y: int) -> list[str]:
    power = 10.0 ** math.floor(math.log10(longest / 10))
    step = next(power * factor for factor in (1, 2, 5, 10) if longest / (power * factor) <= 12)
    shapes = [f'<path d="M{LEFT} {y}H{WIDTH - RIGHT}" stroke="#444"/>']
    for tick in range(int(longest / step) + 1):
        x = LEFT + tick * step * scale
        shapes.append(f'<path d="M{x:.1f} {y}v4" stroke="#444"/>')
        shapes.append(text(x, y + 17, f"{tick * step:g} ms", 'text-anchor="middle"'))
    for index, kind in enumerate(COLOURS):
        x = LEFT + 130 * index
        shapes += [box(x, y + 30, BAR, fill(kind)), text(x + BAR + 6, y + 44, kind)]
    return shapes


def draw(panels: list[Panel]) -> str:
    longest = max(panel.end - panel.start for panel in panels)
    scale = (WIDTH - LEFT - RIGHT) / longest
    shapes, y = [], 10
    for panel in panels:
        heading = f"{panel.title}: {panel.end - panel.start:.4g} ms"
        shapes.append(text(12, y + 15, heading, 'font-size="14" font-weight="bold"'))
        y += ROW
        for track in sorted({bar.track for bar, _ in panel.bars}):
            shapes.append(text(12, y + 14, ", ".join(track)))
            for bar, inside in panel.bars:
                if bar.track == track:
                    shapes += draw_bar(bar, inside, panel.start, scale, y)
            y += ROW
        y += 8
    shapes += draw_axis(longest, scale, y)
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 60}" width="{WIDTH}" '
        f'height="{y + 60}" font-family="sans-serif" font-size="11" fill="#111">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", metavar="[TITLE=]FILE")
    parser.add_argument("--range", default="step", help='the outer range; "step" by default')
    arguments = parser.parse_args()
    panels = []
    try:
        for trace in arguments.traces:
            title, _, path = trace.partition("=")
            panels.append(read_panel(title, Path(path or title), arguments.range))
    except TraceError as error:
        print(f"draw_timeline: {error}", file=sys.stderr)
        return 1
    sys.stdout.buffer.write(draw(panels).encode())
    return 0


if __name__ == "__main__":
    sys.exit(main())
