"""Peers as further rows of our Google Benchmark file."""

from __future__ import annotations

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
