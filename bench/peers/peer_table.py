"""Peers as further rows of our Google Benchmark file, and the table of ratios that it gives."""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from typing import Any

Row = dict[str, Any]


def repetitions_by_name(rows: list[Row]) -> dict[str, list[Row]]:
    grouped = defaultdict(list)
    for row in rows:
        if row["run_type"] == "iteration":
            grouped[row["name"]].append(row)
    return dict(grouped)


def blank_row(name: str) -> Row:
    return {"name": name, "run_name": name, "run_type": "iteration", "time_unit": "ms"}


def error_row(name: str, message: str) -> Row:
    return {**blank_row(name), "error_occurred": True, "error_message": message}


def timed_rows(name: str, seconds: list[float], ours: Row) -> list[Row]:
    """A peer does the same work as `ours`, so its rates are ours, scaled by the times."""
    rates = [key for key in ("tflops", "bytes_per_second", "ceiling_share") if key in ours]
    return [
        {
            **blank_row(name),
            "repetitions": len(seconds),
            "repetition_index": index,
            "iterations": 1,
            "real_time": 1e3 * elapsed,
            "cpu_time": 1e3 * elapsed,
            **{key: ours[key] * ours["real_time"] / (1e3 * elapsed) for key in rates},
        }
        for index, elapsed in enumerate(seconds)
    ]


def median_of(rows: list[Row], key: str) -> float | None:
    if any(row.get("error_occurred") or key not in row for row in rows):
        return None
    return float(statistics.median(row[key] for row in rows))


def figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def peer_cell(peer: str, rows: list[Row], our_time: float | None) -> str:
    their_time = median_of(rows, "real_time")
    if their_time is None or our_time is None:
        return f"{peer}: {rows[0].get('error_message', '').split(':')[0]}"
    return f"{peer} {figure(their_time)} (**{their_time / our_time:.2f}**)"


def markdown_table(rows: list[Row]) -> str:
    ours: dict[str, list[Row]] = {}
    peers: dict[str, dict[str, list[Row]]] = defaultdict(dict)
    notes: dict[str, None] = {}
    for name, repetitions in repetitions_by_name(rows).items():
        marker = re.search(r"/peer:([^/]+)", name)
        if marker:
            peers[name.replace(marker[0], "")][marker[1]] = repetitions
        else:
            ours[name] = repetitions
        if repetitions[0].get("error_occurred"):
            notes[f"- {marker[1] if marker else name} {repetitions[0]['error_message']}"] = None

    lines = [
        "| Benchmark | Ours, ms | TFLOP/s | Share of ceiling | Peer, ms (our speed over its) |",
        "|---|--:|--:|--:|---|",
    ]
    for name, repetitions in ours.items():
        time, share = median_of(repetitions, "real_time"), median_of(repetitions, "ceiling_share")
        if name not in peers and time is not None:
            continue
        cells = [
            f"`{name.removesuffix('/manual_time')}`",
            figure(time) or "failed",
            figure(median_of(repetitions, "tflops")),
            "" if share is None else f"{share:.0%}",
            "; ".join(peer_cell(peer, timed, time) for peer, timed in peers[name].items()),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", *notes]).rstrip()
