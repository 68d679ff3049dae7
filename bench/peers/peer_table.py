"""The rows of a run as Markdown: a table for each kind of op, and the ratios that sum it up."""

from __future__ import annotations

import re
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from peer_rows import Row, median_of, repetitions_by_name

CUDA_TITLES = {
    "attention": "Dense attention",
    "qsa_attention": "Sparse attention",
    "qsa": "Sparse attention",
    "qsa_select": "Selection",
    "gdn": "Gated DeltaNet",
}
OTHER_TITLES = {"cuda": "Ops bound by memory", "cpu": "CPU kernels", "reference": "The reference"}

# It does more work than we do, so the point is what share of its time we take.
DENSE_PEER = "cudnn_dense"

# Benchmarks that should cost alike: the part of a name that differs, and the pattern in its place.
TWINS = (
    (r"^((?:partition|roll)/.*)/sequences:\d+", "", "real_time", "time on one sequence"),
    (r"^(attention/.*)/ragged:.*", r"/sequences:.*", "tflops", "TFLOP/s on equal lengths"),
    (r"^(gdn/.*)_g0", "", "real_time", "time with decay"),
)


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "tflops": ("TFLOP/s", figure),
    "ceiling_share": ("Share of ceiling", "{:.0%}".format),
    "workspace_bytes": ("Workspace, MB", lambda size: f"{size / 1e6:.0f}"),
    "selection_overlap": ("Overlap", "{:.2f}".format),
}


@dataclass
class Benchmark:
    name: str
    ours: list[Row]
    peers: dict[str, list[Row]] = field(default_factory=dict)

    def title(self) -> str:
        op, _, backend, _ = self.name.split("/", 3)
        return (CUDA_TITLES if backend == "cuda" else {}).get(op, OTHER_TITLES[backend])

    def speed_over(self, peer: str) -> float | None:
        ours, theirs = (median_of(rows, "real_time") for rows in (self.ours, self.peers[peer]))
        return theirs / ours if ours and theirs else None

    def peer_cell(self, peer: str) -> str:
        if peer not in self.peers:
            return ""
        time, speed = median_of(self.peers[peer], "real_time"), self.speed_over(peer)
        if time is None or speed is None:
            return f"{peer}: {self.peers[peer][0].get('error_message', '').split(':')[0]}"
        ratio = f"{1 / speed:.3f}" if peer == DENSE_PEER else f"{speed:.2f}"
        return f"{figure(time)} (**{ratio}**)"

    def cell(self, key: str, show: Callable[[float], str] = figure) -> str:
        value = median_of(self.ours, key)
        return "" if value is None else show(value)


def benchmarks_of(rows: list[Row]) -> list[Benchmark]:
    """Those that have a peer, or that failed."""
    found: dict[str, Benchmark] = {}
    for full_name, repetitions in repetitions_by_name(rows).items():
        name = full_name.removesuffix("/manual_time")
        if marker := re.search(r"/peer:([^/]+)", name):
            found[name.replace(marker[0], "")].peers[marker[1]] = repetitions
        else:
            found[name] = Benchmark(name, repetitions)
    return [one for one in found.values() if one.peers or one.ours[0].get("error_occurred")]


def table(group: list[Benchmark]) -> Iterator[str]:
    keys = [key for key in COLUMNS if any(key in one.ours[0] for one in group)]
    peers = list(dict.fromkeys(peer for one in group for peer in one.peers))
    heads = ["Ours, ms", *(COLUMNS[key][0] for key in keys)] + [
        f"{peer}, ms (our {'time' if peer == DENSE_PEER else 'speed'} over its)" for peer in peers
    ]
    yield f"| Benchmark | {' | '.join(heads)} |"
    yield "|---|" + "--:|" * len(heads)
    for one in group:
        cells = [f"`{one.name}`", one.cell("real_time") or "failed"]
        cells += [one.cell(key, COLUMNS[key][1]) for key in keys]
        yield f"| {' | '.join([*cells, *map(one.peer_cell, peers)])} |"


def means_over_cudnn(group: list[Benchmark]) -> Iterator[str]:
    for direction in ("forward", "backward"):
        beside = [one for one in group if "cudnn" in one.peers and f"/{direction}/" in one.name]
        speeds = [speed for one in beside if (speed := one.speed_over("cudnn"))]
        if len(speeds) > 1:
            yield (
                f"- {direction.capitalize()}, over {len(speeds)} shapes: "
                f"**{statistics.geometric_mean(speeds):.2f}** times cuDNN's speed in the "
                f"geometric mean, and {min(speeds):.2f} at worst."
            )


def twin_ratios(group: list[Benchmark]) -> Iterator[str]:
    for marker, in_its_place, key, words in TWINS:
        for one in group:
            if not (match := re.match(marker, one.name)):
                continue
            pattern = re.escape(match[1]) + in_its_place + re.escape(one.name[match.end() :])
            for twin in (other for other in group if re.fullmatch(pattern, other.name)):
                value, usual = median_of(one.ours, key), median_of(twin.ours, key)
                if value and usual:
                    yield f"- `{one.name}`: **{value / usual:.3f}** of our {words}."


def errors(group: list[Benchmark]) -> Iterator[str]:
    for one in group:
        for who, rows in {f"`{one.name}`": one.ours, **one.peers}.items():
            if rows[0].get("error_occurred"):
                yield f"- {who} {rows[0]['error_message']}"


def conditions(context: dict[str, Any]) -> str:
    phrases = {
        "card": "{}",
        "driver": "driver {}",
        "cuda_peak_tflops": "measured ceilings {} TFLOP/s",
        "cuda_copy_gb_per_second": "{} GB/s",
        "cpu_model": "{}",
        "cpu_threads": "{} threads",
        "commit": "commit {:.12}",
        "peers": "{}",
    }
    return "; ".join(text.format(context[key]) for key, text in phrases.items() if context.get(key))


def markdown(results: dict[str, Any], method: str) -> str:
    benchmarks = benchmarks_of(results["benchmarks"])
    parts = [f"{conditions(results['context'])}. {method}"]
    for title in dict.fromkeys((*CUDA_TITLES.values(), *OTHER_TITLES.values())):
        if group := [one for one in benchmarks if one.title() == title]:
            notes = dict.fromkeys([*means_over_cudnn(group), *twin_ratios(group), *errors(group)])
            parts += [f"### {title}", "\n".join(table(group)), "\n".join(notes)]
    return "\n\n".join(filter(None, parts)) + "\n"
