"""The scoreboard: merging hosts' reports, and the page in a real browser."""

import json
import runpy
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from driver import HOSTILE, find_browser, inspect

ROOT = Path(__file__).resolve().parents[2]

STEPS = """
const names = () => texts("#kernels tbody b").concat(texts("#models tbody b"));
const seen = { headline: byId("headline").textContent, rows: cells("tbody tr") };
enter("verdict", "wrong");
seen.wrong = names();
enter("subject", "padded");
seen.wrongWhenPadded = names();
enter("verdict", "");
enter("subject", "");
enter("hardware", "A card");
seen.onCard = names();
enter("hardware", "");
enter("search", "MIXER");
seen.searched = names();
return seen;
"""


def kernel(name, verdict, hardware="x86_64 CPU"):
    row = dict(name=name, kernel="f", op="roll", note="", versions={"lib": "1.0"}, verdict=verdict)
    if verdict == "not run":
        return {**row, "reason": "it needs a GPU"}
    counts = {"pass": 3, "wrong": int(verdict == "wrong"), "imprecise": 0, "raises": 0}
    failure = dict(verdict=verdict, count=1, is_shrunk=True, command="repeat it", cause="")
    return dict(
        **row,
        reason="",
        hardware=hardware,
        selection="--tier=smoke",
        switches=[],
        is_whole=True,
        counts={**counts, "unsupported": 0},
        worst_ratio="inf" if verdict == "wrong" else "0.25",
        left_out={"roll": ["cp=2"]},
        declined={},
        failures=[{**failure, "message": HOSTILE}] if verdict == "wrong" else [],
    )


SURVEY = {
    "hardware": "x86_64 CPU",
    "versions": {"transformers": "5.0"},
    "dtype": "fp32",
    "architectures": [
        {"name": "huge", "not_run": "it cannot be made tiny", "ways": {}},
        {
            "name": "leaky",
            "command": "seamcheck model leaky",
            "ways": {"packed": {"status": "fail", "module": "mixer"}, "padded": {"status": "pass"}},
        },
    ],
}


class Scoreboard(unittest.TestCase):
    def setUp(self):
        self.docs = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (self.docs / "reference").mkdir()
        self.manual = Path(shutil.copy(ROOT / "docs/reference/peers.md", self.docs / "reference"))

    def add(self, *reports):
        paths = [self.docs / f"{number}.json" for number in range(len(reports))]
        for path, report in zip(paths, reports, strict=True):
            path.write_text(json.dumps(report))
        command = [sys.executable, ROOT / "scripts/scoreboard.py", "--docs", self.docs]
        return subprocess.run([*command, "--add", *paths], capture_output=True, text=True)

    def test_hosts_are_merged_and_filtered(self):
        on_cpu = [kernel("a", "raises"), kernel("b", "not run"), kernel("c", "not run")]
        self.add({"kernels": on_cpu}, SURVEY)
        self.add({"kernels": [kernel("a", "wrong")]}, {"kernels": [kernel("b", "pass", "A card")]})
        seen = inspect(self.docs / "scoreboard/index.html", STEPS)
        self.assertEqual(
            seen["headline"],
            "Of 2 kernels that ran, 1 gave a wrong result in some row; 1 more did not run. "
            "A GPU gave 1 of their rows. "
            "Of 1 architecture that ran, 1 gave a wrong result in some row; 1 more did not run.",
        )
        verdicts = [row[2] for row in seen["rows"]]
        self.assertEqual(verdicts, ["wrong", "pass", "not run", "wrong", "not run"])
        self.assertIn(f"Shrunk: {HOSTILE}repeat it", seen["rows"][0][-1])
        self.assertEqual(seen["rows"][2][-1], "it needs a GPU")
        self.assertIn("First wrong module: mixer", seen["rows"][3][-1])
        self.assertEqual((seen["wrong"], seen["wrongWhenPadded"]), (["a", "leaky"], []))
        self.assertEqual((seen["onCard"], seen["searched"]), (["b"], ["leaky"]))
        self.assertFalse(seen["injected"])
        self.assertIn("| lib 1.0 | A card | b |  |  |  |  | 0.25 |", self.manual.read_text())
        self.assertIn("have not been run: c.", self.manual.read_text())

    def test_a_row_of_another_tier_says_so(self):
        deeper = {**kernel("a", "wrong"), "selection": "--tier=standard"}
        self.add({"kernels": [kernel("a", "pass"), deeper]})
        self.assertIn("| a | a (--tier=standard) |", self.manual.read_text())

    def test_a_changed_verdict_and_a_lost_adapter_are_noticed(self):
        rows = [kernel("a", "pass"), kernel("b", "wrong")]
        self.add({"kernels": rows})
        changes = runpy.run_path(str(ROOT / "scripts/scoreboard.py"))["changes"]
        results = self.docs / "scoreboard/results"
        self.assertEqual(changes({"kernels": rows}, results), [])
        for verdict in ("pass", "not run"):
            [line] = changes({"kernels": [rows[0], kernel("b", verdict)]}, results)
            self.assertIn(f"has wrong, and now it is {verdict}", line)
        self.assertTrue(changes({"kernels": [kernel("a", "not run")]}, results))

    def test_another_file_is_refused(self):
        done = self.add({"cases": []})
        self.assertEqual(done.returncode, 2)
        self.assertIn("is no report", done.stderr)

    def test_what_is_published_follows_from_the_stored_results(self):
        shutil.copytree(ROOT / "docs/scoreboard", self.docs / "scoreboard")
        page = self.docs / "scoreboard/index.html"
        steps = 'return { rows: cells("tbody tr"), headline: byId("headline").textContent };'
        published = inspect(page, steps), self.manual.read_text()
        self.assertEqual(self.add().returncode, 0)
        self.assertEqual((inspect(page, steps), self.manual.read_text()), published)
        self.assertGreater(len(published[0]["rows"]), 15)


if __name__ == "__main__":
    find_browser()
    unittest.main()
