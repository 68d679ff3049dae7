"""The sustained run as Markdown: the ratios that sum it up, and a table for each group of rows."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from peer_rows import median_of
from peer_table import Benchmark, figure

PASSES = {"forward": "forward", "backward": "adjoint", "forward_backward": "step"}
# Their rows differ in kind, or each has a target of its own, so that a mean would say nothing.
LISTED = ("Sparse attention", "A real model's activations", "Moving rows")


@dataclass
class Result:
    group: str
    title: str
    direction: str
    ours: float  # In ms, as are the peers' times.
    peers: dict[str, float]
    errors: dict[str, str] = field(default_factory=dict)
    workspace: int | None = None

    @property
    def speed(self) -> float:
        return min(self.peers.values()) / self.ours

    @property
    def fastest(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)


def result_of(one: Benchmark, title: str) -> Result:
    """From seamcheck_bench, which alone can run several ranks on one device."""
    rows = {"ours": one.ours, **one.peers}
    times = {name: time for name, own in rows.items() if (time := median_of(own, "real_time"))}
    errors = {name: own[0]["error_message"] for name, own in rows.items() if name not in times}
    if "ours" in errors:
        raise RuntimeError(f"{one.name}: {errors['ours']}")
    return Result("Moving rows", title, one.name.split("/")[1], times.pop("ours"), times, errors)


def _grouped(results: list[Result], field_name: str) -> dict[str, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[getattr(result, field_name)].append(result)
    return groups


def _line(work: str, results: list[Result], has_mean: bool = False) -> str:
    """The worst of each direction, or the geometric mean."""
    ways = _grouped(results, "direction")
    combine = statistics.geometric_mean if has_mean else min
    cells = [
        f"**{combine([one.speed for one in own]):.2f}**" if own else ""
        for own in (ways["forward"], ways["forward_backward"] + ways["backward"])
    ]
    peers = ", ".join(dict.fromkeys(one.fastest for one in results))
    return f"| {work} | {peers} | {' | '.join(cells)} |"


def summary(results: list[Result]) -> Iterator[str]:
    yield "| Our speed over the fastest peer | Fastest | Forward | Step or adjoint |"
    yield "|---|---|--:|--:|"
    for group, own in _grouped([one for one in results if one.peers], "group").items():
        titles = _grouped(own, "title")
        if group in LISTED or len(titles) == 1:
            yield from (_line(f"{group}, {title}", rows) for title, rows in titles.items())
        else:
            yield _line(f"{group}, geometric mean of {len(titles)} rows", own, has_mean=True)
            yield _line(f"{group}, worst row", own)


def table(results: list[Result]) -> Iterator[str]:
    peers = list(dict.fromkeys(peer for one in results for peer in one.peers))
    heads = ["Ours, ms", *(f"{peer}, ms" for peer in peers), "Our speed over the fastest"]
    has_workspace = any(one.workspace is not None for one in results)
    heads += ["Our backward workspace, MB"] * has_workspace
    yield f"| Row | Pass | {' | '.join(heads)} |"
    yield "|---|---|" + "--:|" * len(heads)
    for one in results:
        cells = [one.title, PASSES[one.direction], figure(one.ours)]
        cells += [figure(one.peers[peer]) if peer in one.peers else "" for peer in peers]
        cells.append(f"**{one.speed:.2f}**" if one.peers else "")
        cells += ["" if one.workspace is None else f"{one.workspace / 1e6:.0f}"] * has_workspace
        yield f"| {' | '.join(cells)} |"


def notes(results: list[Result]) -> Iterator[str]:
    """What the summary would otherwise hide, and the workspace of the delta rule."""
    untimed = defaultdict(list)
    for one in results:
        for peer, error in one.errors.items():
            untimed[peer, error].append(f"{one.title} ({PASSES[one.direction]})")
    for (peer, error), rows in untimed.items():
        where = rows[0] if len(rows) == 1 else f"{len(rows)} rows, such as {rows[0]}"
        yield f"- **{peer} was not timed** on {where}: `{error.replace('`', '')}`"
    held = [one.workspace for one in results if one.group == "Gated DeltaNet" and one.workspace]
    if held:
        yield f"- Gated DeltaNet's backward workspace is at most **{max(held) / 1e9:.2f} GB**."


def markdown(results: list[Result], conditions: str) -> str:
    parts = [conditions, "### Summary", "\n".join(summary(results)), "\n".join(notes(results))]
    for group, own in _grouped(results, "group").items():
        parts += [f"### {group}", "\n".join(table(own))]
    return "\n\n".join(filter(None, parts)) + "\n"
