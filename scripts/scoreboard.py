#!/usr/bin/env python3
"""Regenerates the scoreboard: docs/scoreboard/index.html, and its table in docs/reference/peers.md.

It judges the kernels and the architectures that are installed here, and merges their rows with
those of other hosts in docs/scoreboard/results. Run it with the interpreter that has Seamcheck.
"""

import argparse
import collections
import json
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

Row = dict[str, Any]

ROOT = Path(__file__).resolve().parents[1]
BEGIN, END = "<!-- scripts/scoreboard.py writes this. -->\n", "<!-- Up to here. -->\n"
NOT_RUN = "not run"

PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'">
<title>Seamcheck scoreboard</title>
<style>
{style}</style>
</head>
<body>
<noscript>This page needs JavaScript.</noscript>
{body}<script type="application/json" id="data">{data}</script>
<script>
{kit}</script>
<script>
{script}</script>
</body>
</html>
"""


def read(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_rows(path: Path, rows: list[Row]) -> None:
    """One on each line, so that a diff shows which have changed."""
    text = ",\n".join(map(json.dumps, rows))
    text = re.sub(r"\(at /[^\s\"]*/([^\s\"/]+\))", r"(in \1", text)  # Paths belong to one host.
    path.write_text(f"[\n{text}\n]\n")


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", text.lower()).strip("-")


def hardware_of(row: Row) -> str:
    return NOT_RUN if row["verdict"] == NOT_RUN else row["hardware"]


def identity(row: Row) -> str:
    is_run = row["verdict"] != NOT_RUN
    return json.dumps([row["name"], *([row["versions"], row["selection"]] if is_run else [])])


def store(report: Any, results: Path) -> None:
    """A row replaces that of the same adapter, versions and cases on the same hardware."""
    results.mkdir(parents=True, exist_ok=True)
    if "architectures" in report:
        version = report["versions"]["transformers"]
        name = slug(f"models {report['hardware']} transformers {version} {report['dtype']}")
        heading = {key: report[key] for key in ("hardware", "versions", "dtype")}
        write_rows(results / f"{name}.json", [heading, *report["architectures"]])
    for row in report.get("kernels", []):
        path = results / f"kernels-{slug(hardware_of(row))}.json"
        rows = {identity(each): each for each in [*(read(path) if path.exists() else []), row]}
        write_rows(path, [rows[key] for key in sorted(rows)])


def measure(*command: str) -> Any:
    with TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        subprocess.run([sys.executable, "-m", *command, "--json", report], check=False)
        if not report.exists():
            sys.exit(f"{' '.join(command)} wrote no report")
        return read(report)


def changes(report: Any, results: Path) -> list[str]:
    """How this host's verdicts differ from the stored ones for the same versions."""
    found = {(hardware_of(row), identity(row)): row["verdict"] for row in report["kernels"]}
    stored = {(hardware_of(row), identity(row)): row for row in kernel_rows(results)}
    hosts = {hardware for hardware, _ in found} - {NOT_RUN}
    installed = {row["name"]: row["versions"] for row in report["kernels"]}
    expected = {
        key: row["verdict"]
        for key, row in stored.items()
        if key[0] in hosts and row["versions"] == installed.get(row["name"])
    }
    lines = [
        f"{key[1]}: the scoreboard has {expected.get(key, 'no row')}, and now it is {now}"
        for key in sorted({*expected, *(key for key in found if key[0] in hosts)})
        if (now := found.get(key, NOT_RUN)) != expected.get(key)
    ]
    return lines if hosts else ["no adapter ran"]


def kernel_rows(results: Path) -> list[Row]:
    """An adapter is shown as not run only if no host has run it."""
    rows = [row for path in sorted(results.glob("kernels-*.json")) for row in read(path)]
    were_run = {row["name"] for row in rows if row["verdict"] != NOT_RUN}
    shown = [row for row in rows if row["verdict"] != NOT_RUN or row["name"] not in were_run]
    return sorted(shown, key=lambda row: (row["verdict"] == NOT_RUN, row["name"]))


def model_verdict(row: Row) -> str:
    ways = row["ways"].values()
    classes = {
        {"precision": "imprecise"}.get(way.get("cause"), "wrong")
        if way["status"] == "fail"
        else {"error": "raises"}.get(way["status"], way["status"])
        for way in ways
    }
    in_order = ("wrong", "raises", "imprecise", "pass", "unsupported")
    return next((verdict for verdict in in_order if verdict in classes), NOT_RUN)


def model_rows(results: Path) -> list[Row]:
    rows = []
    for heading, *architectures in map(read, sorted(results.glob("models-*.json"))):
        rows += [{**heading, **row, "verdict": model_verdict(row)} for row in architectures]
    return sorted(rows, key=lambda row: row["name"])


def page(kernels: list[Row], models: list[Row]) -> str:
    kit, own = ROOT / "harness/report/page", ROOT / "scripts/scoreboard_page"
    data = json.dumps({"kernels": kernels, "models": models}, separators=(",", ":"))
    return PAGE.format(
        style=(kit / "style.css").read_text("utf-8"),
        kit=(kit / "page.js").read_text("utf-8"),
        body=(own / "body.html").read_text("utf-8"),
        script=(own / "main.js").read_text("utf-8"),
        data=data.replace("<", "\\u003c"),  # In a string, it might close the element.
    )


def cell(text: str) -> str:
    return re.sub(r"([\\|<>`*_\[\]])", r"\\\1", " ".join(text.split()))


def library_of(row: Row) -> str:
    return " ".join(next(iter(row["versions"].items())))


def label_of(row: Row) -> str:
    """The cases are named if they are not those of the doctor's default."""
    name, selection = row["name"].rpartition(":")[2], row["selection"]
    label = name if selection == "--tier=smoke" else f"{name} ({selection})"
    return label if row["is_whole"] else f"{label} (interrupted)"


def table(kernels: list[Row], models: list[Row]) -> str:
    columns = ("pass", "wrong", "imprecise", "raises", "unsupported")
    libraries = collections.defaultdict(list)
    for row in kernels:
        if row["verdict"] != NOT_RUN:
            libraries[library_of(row), row["hardware"]].append(row)
    lines = [
        ["Library", "Hardware", *map(str.capitalize, columns), "Worst error / limit of a pass"],
        ["---"] * (len(columns) + 3),
    ]
    for (library, hardware), rows in sorted(libraries.items()):
        names = collections.defaultdict(set)
        for row in rows:
            names[row["verdict"]].add(label_of(row))
        ratios = [float(row["worst_ratio"] or 0) for row in rows if row["verdict"] == "pass"]
        listed = [", ".join(sorted(names[verdict])) for verdict in columns]
        lines.append([library, hardware, *listed, f"{max(ratios):.2f}" if ratios else ""])
    surveys = collections.defaultdict(list)
    for row in models:
        version = f"{row['versions']['transformers']} in {row['dtype']}"
        surveys[version, row["hardware"]].append(row["verdict"])
    for (version, hardware), verdicts in sorted(surveys.items()):
        title = f"{len(verdicts) - verdicts.count(NOT_RUN)} architectures of transformers {version}"
        lines.append([title, hardware, *(str(verdicts.count(each)) for each in columns), ""])
    text = "".join(f"| {' | '.join(map(cell, line))} |\n" for line in lines)
    if missing := [cell(row["name"]) for row in kernels if row["verdict"] == NOT_RUN]:
        text += f"\nThese adapters have not been run: {', '.join(missing)}.\n"
    return text


def render(docs: Path) -> None:
    results = docs / "scoreboard/results"
    kernels, models = kernel_rows(results), model_rows(results)
    (docs / "scoreboard/index.html").write_text(page(kernels, models), "utf-8")
    manual = docs / "reference/peers.md"
    before, _, rest = manual.read_text("utf-8").partition(BEGIN)
    after = rest.partition(END)[2]
    manual.write_text(f"{before}{BEGIN}\n{table(kernels, models)}\n{END}{after}", "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--add",
        nargs="*",
        type=Path,
        metavar="FILE",
        help="judge nothing, but merge the JSON reports of a doctor or a survey on another host",
    )
    parser.add_argument("--only", choices=["kernels", "models"], help="judge only these")
    parser.add_argument(
        "--check", action="store_true", help="write nothing, but fail if a kernel's verdict changed"
    )
    parser.add_argument("--tier", default="smoke", help="of the kernels' cases (default: smoke)")
    parser.add_argument("--docs", type=Path, default=ROOT / "docs", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    results = flags.docs / "scoreboard/results"
    doctor = "seamcheck", "doctor", f"--tier={flags.tier}"
    if flags.check:
        sys.exit("\n".join(changes(measure(*doctor), results)) or 0)
    for path in flags.add or []:
        try:
            report = read(path)
        except (OSError, ValueError) as error:
            parser.error(f"cannot read {path}: {error}")
        if not (isinstance(report, dict) and report.keys() & {"kernels", "architectures"}):
            parser.error(f"{path} is no report of `seamcheck doctor` or of the survey of models")
        store(report, results)
    if flags.add is None and flags.only != "models":
        store(measure(*doctor), results)
    if flags.add is None and flags.only != "kernels":
        store(measure("seamcheck.models.survey"), results)
    render(flags.docs)


if __name__ == "__main__":
    main()
