"""The examples that run on a CPU give the verdicts in docs/reference/peers.md."""

import subprocess
from pathlib import Path

import pytest

from seamcheck.core.library import program
from seamcheck.running.run import environment

EXAMPLES = Path(__file__).parents[2] / "examples/python"

PACK = "attention lens=67,0,3 padded=68,0,4 hq=4 hkv=2 d=16 causal=1 grad=1"
GDN = "hk=1 hv=2 k=16 data=slow grad=1"

PEERS = [
    ("sdpa.py:sdpa_per_sequence", [PACK], None),
    ("flex.py:flex", [PACK.replace("grad=1", "window_left=5")], None),
    ("zigzag_ring.py:ring", [f"{PACK} cp=2", "attention lens=7,11 cp=3 grad=1"], None),
    ("transformers_gdn.py:batched", [f"gdn format=bshd lens=70,3 with=h0,dht {GDN}"], None),
    ("transformers_gdn.py:packed", [f"gdn lens=5,3 {GDN}"], "boundaries are ignored"),
    ("transformers_gdn.py:convolution", ["conv1d format=bshd lens=9,2 with=bias grad=1"], None),
    ("transformers_qsa.py:indexer", ["qsa format=bshd lens=31,9 topk=3"], None),
    ("megatron_roll.py:batched", [f"roll format=bshd lens=24,24 cp={n}" for n in (1, 2, 3)], None),
    ("megatron_roll.py:any_shift", ["roll format=bshd lens=8 shift=-2"], "wrap round"),
    ("megatron_roll.py:packed", ["roll lens=7,11 cp=2 padding=shift"], "unpadded offsets"),
]


@pytest.mark.parametrize(("backend", "cases", "cause"), PEERS, ids=[peer[0] for peer in PEERS])
def test_peer(backend, cases, cause):
    # The program itself, since the package's command would import the example a second time.
    command = [
        program(),
        "run",
        "--jobs=1",
        "--require=cp=1|2|3",
        f"--backend={EXAMPLES / backend}",
    ]
    command += [f"--case={case}" for case in cases]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=900)
    assert done.returncode == (1 if cause else 0), done.stdout + done.stderr
    assert (cause or f"{len(cases)} passed") in done.stdout


def test_the_command_fits_the_matrix_to_sdpa(python):
    backend = f"--backend={EXAMPLES}/sdpa.py:sdpa"
    code, text = python("-m", "seamcheck", "run", "--tier=smoke", "--jobs=1", backend)
    assert code == 0 and int(text.splitlines()[-1].split()[0]) >= 30, text


def test_the_wrong_roll_is_caught_shrunk_and_explained(python):
    _, text = python(EXAMPLES / "wrong_roll.py")
    assert "FAIL roll" in text and "shrunk:" in text and "its own shard for the whole" in text
