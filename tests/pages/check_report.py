"""The conformance report, in a real browser."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

from driver import HOSTILE, find_browser, inspect, seamcheck

STEPS = """
const canvas = all("canvas")[0];
const image = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
const map = data.groups[0].cases[0].heatMap;
function probe(row, line) {
  const [x, y] = [rowToX(map, row + 0.5), PLOT.top + ((line + 0.5) * plotHeight(map)) / map.lines];
  const pixel = Math.floor(2 * y) * image.width + Math.floor(2 * x);
  const [red, , blue] = image.data.subarray(4 * pixel);
  return [red > blue, describePoint(map, x, y)];
}
const seen = {
  verdict: byId("verdict").textContent,
  counts: texts("#counts .badge"),
  grid: cells("#grid tbody tr"),
  kinds: texts(".group > summary"),
  account: texts(".group:first-child > dl dd"),
  shrunk: texts(".shrunk summary"),
  remarks: texts("#remarks h2"),
  headroom: cells("#headroom tbody tr"),
  closest: cells("#closest tbody tr")[0],
  page: byId("failures").textContent,
  points: [probe(100, 1), probe(100, 2), probe(200, 0), probe(60, 0)],
};
all("#grid button")[1].click();
seen.picked = texts(".group > dl dd:first-of-type");
all("#grid button")[1].click();
enter("search", "CASE 120");
seen.searched = texts(".group > dl dd:first-of-type");
return seen;
"""


class LargeFailingRun(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        html = subprocess.check_output([os.environ["SAMPLE_REPORT"], HOSTILE])
        cls.size = len(html)
        with tempfile.TemporaryDirectory() as scratch:
            page = Path(scratch) / "report.html"
            page.write_bytes(html)
            cls.seen = inspect(page, STEPS)

    def test_stays_small_and_says_what_it_left_out(self):
        self.assertLess(self.size, 2_200_000)
        self.assertIn("more cases of this kind", self.seen["page"])

    def test_counts_every_case(self):
        self.assertEqual(self.seen["verdict"], "failed")
        self.assertEqual(
            self.seen["counts"],
            ["44,997 pass", "5,000 fail", "1 error", "1 unsupported", "1 refused"],
        )
        self.assertEqual(
            self.seen["grid"],
            [["attention", "✗ 4999/4999", "✗ 1/1"], ["roll", "✗ 1/44991", "✓ 9"]],
        )
        self.assertEqual(self.seen["remarks"], ["Refused", "Unsupported", "Warnings"])

    def test_explains_a_failure_and_keeps_text_as_text(self):
        self.assertFalse(self.seen["injected"])
        parts = ["case 0", "message", "cause", "where", "moved", "repeat"]
        self.assertEqual(self.seen["account"], [f"{part} {HOSTILE}" for part in parts])
        self.assertEqual(self.seen["shrunk"], [f"Smallest case: small {HOSTILE}"])
        self.assertEqual(self.seen["kinds"][1], "error roll 1 case")

    def test_heat_map_is_red_exactly_where_the_limit_is_passed(self):
        self.assertEqual([red for red, _ in self.seen["points"]], [True, False, True, False])
        self.assertIn("position 36 of sequence 1 · rank 0 · head 1", self.seen["points"][0][1])
        self.assertIn("padding · rank 0 · head 0 · not judged", self.seen["points"][3][1])

    def test_headroom_comes_from_passing_cases(self):
        self.assertEqual(
            [row[:4] for row in self.seen["headroom"]],
            [["roll", "bf16", "44,997", "0.75"]],
        )
        self.assertEqual(self.seen["closest"], ["0.75", f"case 7 {HOSTILE}"])

    def test_filters_reach_even_the_last_failure(self):
        self.assertEqual(self.seen["picked"], [f"case 49990 {HOSTILE}"])
        self.assertEqual(self.seen["searched"], [f"case 120 {HOSTILE}"])


class RealRun(unittest.TestCase):
    def test_a_passing_run_shows_no_failures(self):
        with tempfile.TemporaryDirectory() as scratch:
            page = Path(scratch) / "report.html"
            case = "roll format=thd lens=7,11 padded=8,12 cp=2"
            seamcheck("run", "--backend", "cpu", "--case", case, "--html", page).check_returncode()
            seen = inspect(page, "return { text: document.body.innerText };")
        self.assertIn("passed", seen["text"])
        self.assertIn("✓ 1", seen["text"])
        self.assertNotIn("Failures", seen["text"])


if __name__ == "__main__":
    find_browser()
    unittest.main()
