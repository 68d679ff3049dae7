"""An adapter's report as one row of the doctor's table, and of the scoreboard."""

import collections
from collections.abc import Mapping
from typing import Any

from ..core.signature import signature_of
from .catalogue import DECLINED, MISFIT, Adapter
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


def _with_misfits_as_errors(cases: list[Any], whole_run: str) -> list[Any]:
    """An adapter that fits some cases fits this version, so the other cases have raised."""
    if not any(case["status"] in ("pass", "fail") for case in cases):
        return cases
    unknown = {"diagnosis": {"cause": "", "cause_id": ""}, "findings": []}
    raised = {"status": "error", "kind": MISFIT, "command": whole_run, **unknown}
    return [
        {**case, **raised, "reason": case["reason"].removeprefix(f"{MISFIT}: ")}
        if case["status"] == "unsupported" and MISFIT in case["reason"]
        else case
        for case in cases
    ]


def _left_out(op: str, report: Mapping[str, Any]) -> dict[str, list[str]]:
    """The report omits what a selection left out, but a row always tells of the gradients."""
    names = report["left_out"].get(op, [])
    judged = [case["name"] for case in report["cases"] if case["status"] != "unsupported"]
    has_gradients = any("grad=1" in name.split() for name in judged)
    if judged and signature_of(op).incoming_gradients and not has_gradients:
        return {op: list(dict.fromkeys([*names, "gradients"]))}
    return dict(report["left_out"])


def row_of(adapter: Adapter, report: Mapping[str, Any], selection: str) -> Row:
    whole_run = f"seamcheck run --backend {adapter.name} {selection} --jobs=1"
    cases = _with_misfits_as_errors(report["cases"], whole_run)
    counts = collections.Counter(map(_class_of, cases))
    declined = collections.Counter(c["reason"] for c in cases if c["status"] == "unsupported")
    kinds: dict[tuple[str, str], list[Mapping[str, Any]]] = {}
    for case in cases:
        if _class_of(case) in FAILURES:
            kinds.setdefault((_class_of(case), case["kind"]), []).append(case)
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
        verdict = "unsupported" if commonest.startswith(DECLINED) else "not run"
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
        "left_out": _left_out(adapter.op, report),
        "declined": dict(declined.most_common()),
        "failures": failures,
    }
