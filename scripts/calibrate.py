#!/usr/bin/env python3
"""Measures how much of each error limit sound kernels use.

Exports cases, runs a peer on each, judges the dumps with `seamcheck check`, and prints the worst
error over limit by peer, type and output. Exits with 1 if any case fails or cannot run. It needs
PyTorch and h5py, and fla-core for the peers `fla*`. See docs/reference/limits.md.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass, field
from pathlib import Path

ATTENTION_FILLS = (
    "normal counting peaked ahead sharp offset spiked sunken buried tiny edges large zeros"
)
GDN_FILLS = (
    "normal no_decay slow medium fast reset small_beta repeated aligned faint tiny"
    " small_updates large zeros overshoot reflecting"
)
GDN = "gdn hk=1 hv=2 k=128 with=h0,dht grad=1"
RING = "attention lens=2048 hq=2 d=64 causal=1 grad=1"
BACKENDS = ("cpu", "cuda")

# The peers, a descriptor, and its fills. Slow ones come first.
PLAN = [
    ("fla cuda", f"{GDN} lens=8191,3 l2norm=1", GDN_FILLS),
    ("fla cuda", f"{GDN} lens=1,65,700,130 l2norm=0", GDN_FILLS),
    ("fla-kda", f"{GDN} g_per=channel lens=8191,3 l2norm=1", GDN_FILLS),
    ("fla-kda", f"{GDN} g_per=channel lens=1,65,700,130 l2norm=0", GDN_FILLS),
    ("cudnn flash cuda", "attention lens=8191 hq=1 d=64 causal=1 grad=1", ATTENTION_FILLS),
    ("cudnn flash cuda", "attention lens=2053 hq=2 d=128 grad=1", ATTENTION_FILLS),
    ("cudnn flash cuda", "attention lens=515,7 hq=6 d=256 causal=1 grad=1", ATTENTION_FILLS),
    ("cudnn flash cuda", "attention lens=3 lens_k=66051 hq=1 d=64 grad=1", "edges offset large"),
    ("cudnn flash cuda", "attention lens=66051 lens_k=3 hq=1 d=64 grad=1", "normal"),
    ("ring16", f"{RING} cp=8", ATTENTION_FILLS),
    ("ring16 ring", f"{RING} cp=64", ATTENTION_FILLS),
    (
        "eager-conv1d cuda",
        "conv1d lens=8191,2 c=64 activation=silu with=bias grad=1",
        "normal sharp offset tiny large zeros",
    ),
    ("eager-compress cuda", "qsa_compress lens=32767,9", "normal offset faint large zeros"),
    ("eager-select cuda", "qsa_select lens=4099", "normal integers clustered correlated"),
]


@dataclass
class Trial:
    peer: str
    dtype: str
    descriptor: str
    dump: str = ""
    status: str = ""
    reason: str = ""
    ratios: dict[str, float] = field(default_factory=dict)


def plan_batches(peers: list[str], only: str) -> list[list[Trial]]:
    """A batch differs in its fills alone, so its kernels are compiled once."""
    batches = []
    for names, descriptor, fills in PLAN:
        for name in names.split():
            peer = "cpu" if name == "cuda" and "cpu" in peers else name
            for dtype in ("bf16", "fp16"):
                cases = [f"{descriptor} format=thd dtype={dtype} data={f}" for f in fills.split()]
                batch = [Trial(peer, dtype, case) for case in cases if only in case]
                if batch and (not peers or peer in peers):
                    batches.append(batch)
    return batches


def write_dumps(batch: list[Trial], options: argparse.Namespace, folder: str) -> list[Trial]:
    from calibration_peers import add_outputs

    for trial in batch:
        path = Path(tempfile.mkdtemp(dir=folder)) / "dump.h5"
        try:
            # A sampled case is exported without expected values, which `check` computes anyway.
            export = ["golden", "export", "--case", f"{trial.descriptor} sample=1", "--output"]
            subprocess.run(
                [options.seamcheck, *export, path], check=True, stdout=subprocess.DEVNULL
            )
            add_outputs(trial.peer, path, options.device)
            trial.dump = str(path)
        except Exception:
            trial.status, trial.reason = "error", traceback.format_exc(limit=-2)
    return batch


def judge(trial: Trial, options: argparse.Namespace, folder: str) -> None:
    report = Path(tempfile.mkdtemp(dir=folder)) / "report.json"
    command = ["check", trial.dump]
    if trial.peer in BACKENDS:
        command = ["run", "--backend", trial.peer, "--case", trial.descriptor]
    done = subprocess.run(
        [options.seamcheck, *command, "--json", report], check=False, capture_output=True, text=True
    )
    if report.exists():
        verdict = json.loads(report.read_text())["cases"][0]
        trial.status, trial.reason = verdict["status"], verdict["reason"]
        trial.ratios = {name: float(ratio) for name, ratio in verdict["ratios"].items()}
    else:
        trial.status, trial.reason = "error", done.stderr
    if trial.dump and trial.status != "pass" and options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
        shutil.move(trial.dump, options.keep / f"{trial.peer} {trial.descriptor}.h5")
    elif trial.dump:
        Path(trial.dump).unlink()
    if options.log:
        with options.log.open("a") as log:
            log.write(json.dumps(asdict(trial)) + "\n")


def run(batches: list[list[Trial]], options: argparse.Namespace) -> list[Trial]:
    os.environ["OMP_NUM_THREADS"] = "1"
    trials = [trial for batch in batches if batch[0].peer in BACKENDS for trial in batch]
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as peers,
        ThreadPoolExecutor(options.jobs) as judges,
    ):
        dumps = [
            peers.submit(write_dumps, batch, options, folder)
            for batch in batches
            if batch[0].peer not in BACKENDS
        ]
        verdicts = [judges.submit(judge, trial, options, folder) for trial in trials]
        for future in as_completed(dumps):
            for trial in future.result():
                trials.append(trial)
                if trial.dump:
                    verdicts.append(judges.submit(judge, trial, options, folder))
                else:
                    print(f"{trial.peer} cannot run {trial.descriptor}", file=sys.stderr)
        for verdict in verdicts:
            verdict.result()
    return trials


def print_table(trials: list[Trial]) -> None:
    rows: dict[tuple[str, str, str], list[Trial]] = defaultdict(list)
    for trial in trials:
        rows[trial.descriptor.split()[0], trial.peer, trial.dtype].append(trial)
    print("| Op | Peer | Type | Passed | Worst error over limit |\n|---|---|---|---|---|")
    for key, group in sorted(rows.items()):
        worst: dict[str, float] = defaultdict(float)
        for trial in group:
            for name, ratio in trial.ratios.items():
                worst[name] = max(worst[name], ratio)
        passed = sum(trial.status == "pass" for trial in group)
        ratios = ", ".join(f"{name} {ratio:.2f}" for name, ratio in worst.items())
        print(f"| {' | '.join(key)} | {passed} of {len(group)} | {ratios} |")
    for trial in trials:
        if trial.status != "pass":
            print(f"\n{trial.status}: {trial.peer} on {trial.descriptor}\n{trial.reason}")


def main() -> int:
    known = sorted({name for names, _, _ in PLAN for name in names.split()} | set(BACKENDS))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seamcheck", default=Path(__file__).parents[1] / "build/bin/seamcheck")
    parser.add_argument(
        "--peers", nargs="+", choices=known, default=[], help="all by default; cpu replaces cuda"
    )
    parser.add_argument("--only", default="", help="only descriptors that contain this text")
    parser.add_argument("--device", default="cuda", help="where PyTorch runs")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--log", type=Path, help="appends a line of JSON for each verdict")
    parser.add_argument("--keep", type=Path, help="a folder for the dumps that fail")
    options = parser.parse_args()
    if not shutil.which(options.seamcheck):
        parser.error(f"{options.seamcheck} is not a program; build it, or pass --seamcheck")
    batches = plan_batches(options.peers, options.only)
    if not batches:
        parser.error("no case matches --peers and --only")
    trials = run(batches, options)
    print_table(trials)
    return 0 if all(trial.status == "pass" for trial in trials) else 1


if __name__ == "__main__":
    sys.exit(main())
