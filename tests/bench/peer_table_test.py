"""The ratios that bench/peers prints, and its turns with seamcheck_bench, the first argument."""

from __future__ import annotations

import sys
import tempfile
import unittest
from pathlib import Path

from our_run import OurRun
from peer_rows import Row, blank_row, timed_rows
from peer_table import markdown
from sustained_table import Result
from sustained_table import markdown as sustained_markdown


def beside(kind: str, shape: str, milliseconds: float, **peers: float) -> list[Row]:
    ours = {**blank_row(f"{kind}/{shape}"), "real_time": milliseconds, "tflops": 12 / milliseconds}
    rows = [ours]
    for peer, time in peers.items():
        rows += timed_rows(f"{kind}/peer:{peer}/{shape}", [time / 1e3], ours)
    return rows


def text_of(rows: list[Row]) -> str:
    return markdown({"context": {}, "benchmarks": rows}, "")


class Sustained(unittest.TestCase):
    def test_each_row_counts_against_its_own_fastest_peer(self) -> None:
        results = [
            Result("Dense attention", "long", "forward", 1, {"cudnn": 8, "flash": 9}),
            Result("Dense attention", "short", "forward", 2, {"cudnn": 6, "flash": 1}),
            Result("Dense attention", "short", "forward_backward", 2, {"cudnn": 6, "flash": 7}),
        ]
        text = sustained_markdown(results, "")
        self.assertIn("geometric mean of 2 rows | cudnn, flash | **2.00** | **3.00** |", text)
        self.assertIn("worst row | cudnn, flash | **0.50** | **3.00** |", text)

    def test_a_peer_that_failed_is_named_beside_the_summary(self) -> None:
        results = [
            Result("Gated DeltaNet", "a", "forward", 1, {"fla": 3}, {"flash_qla": "no `module`"}),
            Result("Gated DeltaNet", "b", "forward_backward", 1, {}, workspace=1_500_000_000),
        ]
        summary = sustained_markdown(results, "").split("### Gated DeltaNet")[0]
        self.assertIn("**flash_qla was not timed** on a (forward): `no module`", summary)
        self.assertIn("| Gated DeltaNet, a | fla | **3.00** |  |", summary)
        self.assertIn("at most **1.50 GB**", summary)


class Ratios(unittest.TestCase):
    def test_dense_attention_is_summed_up_over_the_shapes_that_cudnn_ran(self) -> None:
        kind = "attention/forward/cuda"
        text = text_of(
            beside(kind, "h/length:8", 1, cudnn=8)
            + beside(kind, "h/sequences:2/length:8", 2, cudnn=1)
            + beside(kind, "h/ragged:3/length:9", 4, flash_attention_2=6)
        )
        self.assertIn(
            "2 shapes: **2.00** times cuDNN's speed in the geometric mean, and 0.50", text
        )
        self.assertIn("length:9` | 4.00 | 3.00 |  | 6.00 (**1.50**) |", text)
        self.assertIn("length:9`: **0.500** of our TFLOP/s on equal lengths", text)

    def test_sparse_attention_takes_a_share_of_the_dense_time(self) -> None:
        rows = beside("qsa_attention/forward/cuda", "h/length:8", 2, cudnn_dense=8, mcore_bridge=8)
        self.assertIn("| 8.00 (**0.250**) | 8.00 (**4.00**) |", text_of(rows))


class Turns(unittest.TestCase):
    def test_each_configuration_can_be_read_before_the_next_starts(self) -> None:
        cases = ["--case=roll lens=3", "--case=roll lens=5"]
        with tempfile.TemporaryDirectory() as scratch:
            command = [sys.argv[1], "--backend=reference", "--benchmark_repetitions=1", *cases]
            run = OurRun(command, Path(scratch) / "results.json")
            counts = [len((run.results() or {}).get("benchmarks", [])) for _ in run.turns()]
        self.assertEqual(counts, [0, 1, 2])
        self.assertEqual(run.process.returncode, 0)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
