"""An adapter's report as one row of the doctor's table, and of the scoreboard."""

import collections
from collections.abc import Mapping
from typing import Any

from .catalogue import Adapter
from .tuning import is_untuned

Row = dict[str, Any]

# The gravest first. A wrong value is worse than an exception, since nothing tells of it.
# "Undiagnosed" is wrong or imprecise: the judge's time for causes ran out.
FAILURES = ("wrong", "raises", "undiagnosed", "imprecise")


def row_without_run(adapter: Adapter, reason: str) -> Row:
    return {
        "name": adapter.name,
        "kernel": adapter.kernel,
        "op": adapter.op,
        "note": adapter.note,
        "versions": adapter.library.versions(),
        "verdict": "not run",
        "reason": reason,
    }


def _class_of(case: Mapping[str, Any]) -> str:
    if case["status"] != "fail":
        return {"error": "raises"}.get(case["status"], case["status"])
    if any(warning.startswith("it may be imprecise") for warning in case["warnings"]):
        return "undiagnosed"
    return "imprecise" if case["diagnosis"]["cause_id"] == "precision" else "wrong"


def _failure(alike: list[Mapping[str, Any]], whole_run: str) -> dict[str, Any]:
    first = next((case for case in alike if "shrunk" in case), alike[0])
    smallest = first.get("shrunk", first)
    findings = smallest["findings"]
    passes_alone = first["diagnosis"]["cause_id"] == "not_repeatable"
    return {
        "verdict": _class_of(first),
        "count": len(alike),
        "is_shrunk": "shrunk" in first,
        "case": smallest["name"],
        "command": whole_run if passes_alone else smallest["command"],
        "message": findings[0]["message"] if findings else first["reason"],
        "cause": first["diagnosis"]["cause"] or smallest["diagnosis"]["cause"],
    }


def row_of(adapter: Adapter, report: Mapping[str, Any], selection: str) -> Row:
    cases = report["cases"]
    counts = collections.Counter(map(_class_of, cases))
    declined = collections.Counter(c["reason"] for c in cases if c["status"] == "unsupported")
    kinds: dict[tuple[str, str], list[Mapping[str, Any]]] = {}
    for case in cases:
        if _class_of(case) in FAILURES:
            kinds.setdefault((_class_of(case), case["kind"]), []).append(case)
    whole_run = f"seamcheck run --backend {adapter.name} {selection} --jobs=1"
    failures = [_failure(alike, whole_run) for alike in kinds.values()]
    failures.sort(key=lambda failure: (FAILURES.index(failure["verdict"]), -failure["count"]))

    commonest = next(iter(declined.most_common(1)), ("nothing was judged",))[0]
    if failures:
        verdict, reason = failures[0]["verdict"], failures[0]["cause"] or failures[0]["message"]
    elif report["interrupted"]:
        verdict, reason = "unfinished", "it was interrupted"
    elif report["exit_code"] == 0:
        verdict, reason = "pass", ""
    else:
        verdict = "unsupported" if commonest.startswith("the library declines") else "not run"
        reason = commonest
    ratios = [float(case["worst_ratio"]) for case in cases if case["ratios"]]
    uses_triton = "triton" in adapter.library.packages
    return {
        **row_without_run(adapter, reason),
        "verdict": verdict,
        "hardware": report["device"].partition(", ")[0],
        "selection": selection,
        "switches": ["SEAMCHECK_UNTUNED=1"] if is_untuned() and uses_triton else [],
        "is_whole": not report["interrupted"],
        "counts": {name: counts[name] for name in ("pass", *FAILURES, "unsupported")},
        # As text, since JSON has no infinity.
        "worst_ratio": f"{max(ratios):.3g}" if ratios else "",
        "left_out": report["left_out"],
        "declined": dict(declined.most_common()),
        "failures": failures,
    }
