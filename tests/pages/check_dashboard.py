"""The dashboard of a made-up history, in a real browser."""

import tempfile
import unittest
from pathlib import Path

from driver import HOSTILE, find_browser, inspect, seamcheck, skip, write_results

REPORT = Path(__file__).parents[1] / "perf/data/report.json"
SHORT = "attention/forward/cuda/d128/length:1024"
LONG = "attention/forward/cuda/d128/length:4096"

STEPS = """
const names = () => texts("#benchmarks button.name");
const seen = {
  unreadable: byId("unreadable").textContent,
  regressions: cells("#regressions tbody tr"),
  rest: texts("#regressions p"),
  rows: cells("#benchmarks tbody tr"),
  conformance: cells("#conformance tbody tr"),
  details: {},
  changes: {},
};
for (const button of all("#benchmarks button.name")) {
  button.click();
  seen.details[byId("detail-name").textContent] = all("#charts canvas").map((canvas) => {
    const chart = Chart.getChart(canvas);
    chart.tooltip.setActiveElements([{ datasetIndex: 0, index: 0 }], { x: 0, y: 0 });
    return Object.fromEntries(chart.data.datasets.map((set) => [set.label, set.data]));
  });
  seen.changes[byId("detail-name").textContent] = cells("#changes tbody tr");
}
enter("op", "attention");
seen.byOp = names();
enter("search", "4096 CUDA");
seen.bySearch = names();
enter("search", "absent");
seen.hidesDetail = byId("detail").hidden;
enter("search", "");
enter("card", "card B");
seen.byCard = names();
return seen;
"""


def write_history(folder):
    for day in range(7):
        benchmarks = {
            SHORT: (1, {}),
            LONG: (5 if day else 4, {"ceiling_share": 0.5, "error_over_limit": 0.25}),
            LONG.replace("cuda/", "cuda/peer:rival/"): (10, {}),
            LONG.replace("cuda/", "cuda/peer:missing/"): (None, {}),
            "mended": (2 if day in (1, 2) else 1, {}),
            "constructor": (1 if day < 6 else None, {}),
            HOSTILE: (1, {}),
        }
        if day < 6:
            benchmarks["dropped"] = (1, {})
        context = {"card": HOSTILE, "commit": f"<i>{day}", "date": f"2026-03-0{day + 1}"}
        results = write_results(folder / "run.json", benchmarks, **context)
        seamcheck("perf", "add", results, "--conformance", REPORT, cwd=folder).check_returncode()
    results = write_results(folder / "run.json", {"gdn/forward": (1, {})}, card="card B")
    seamcheck("perf", "add", results, cwd=folder).check_returncode()
    (next((folder / "perf-history").iterdir()) / "20260101T000000Z-0000-damaged.json").touch()


class Dashboard(unittest.TestCase):
    seen = None

    def row(self, table, name):
        return next(row for row in self.seen[table] if name in row)

    def test_names_stay_text(self):
        self.assertFalse(self.seen["injected"])
        self.assertIn(HOSTILE, self.seen["details"])
        self.assertIn(HOSTILE, self.row("regressions", "constructor"))

    def test_lists_open_regressions_and_not_mended_ones(self):
        self.assertEqual(
            [row[:2] for row in self.seen["regressions"]],
            [["broken", "constructor"], ["vanished", "dropped"], ["slower", LONG]],
        )
        self.assertEqual(
            self.row("regressions", LONG)[3:7], ["<i>0..<i>1", "4 ms", "5 ms", "+25.0%"]
        )

    def test_counts_what_is_settled(self):
        self.assertRegex(self.seen["rest"][0], r"^ [1-3] benchmarks? clearly lost less than 5%")

    def test_names_the_commits_of_a_change_point(self):
        self.assertEqual(self.seen["changes"][LONG], [["<i>0..<i>1", "4 ms", "5 ms", "+25.0%"]])
        self.assertEqual(self.seen["changes"][SHORT], [])

    def test_sets_peers_beside_our_benchmark(self):
        self.assertIn("missing: no time 2× rival ", self.row("rows", LONG))

    def test_charts_hold_the_measurements(self):
        time, error, peers, scaling = self.seen["details"][LONG]
        self.assertEqual(time["median"], [4e6] + [5e6] * 6)
        self.assertEqual(time["upper quartile"][0], 4.02e6)
        self.assertEqual(error["this benchmark"], [0.25] * 7)
        self.assertEqual(error["worst conformance case of this op"], [0.5] * 7)
        self.assertEqual(peers["rival"], [2.5] + [2] * 6)
        self.assertEqual(peers["ceiling"], [0.5] * 7)
        self.assertEqual(scaling["this benchmark"], [{"x": 1024, "y": 1e6}, {"x": 4096, "y": 5e6}])

    def test_filters(self):
        self.assertEqual(self.seen["byOp"], [SHORT, LONG])
        self.assertEqual(self.seen["bySearch"], [LONG])
        self.assertEqual(self.seen["byCard"], ["gdn/forward"])
        self.assertTrue(self.seen["hidesDetail"])

    def test_shows_conformance_and_damage(self):
        self.assertEqual(self.seen["conformance"][0][-6:], ["cpu", "3", "0", "0", "1", "0.5"])
        self.assertIn("damaged.json", self.seen["unreadable"])


if __name__ == "__main__":
    find_browser()
    with tempfile.TemporaryDirectory() as scratch:
        write_history(Path(scratch))
        written = seamcheck("perf", "dashboard", cwd=scratch)
        if "needs Chart.js" in written.stderr:
            skip(written.stderr)
        written.check_returncode()
        Dashboard.seen = inspect(Path(scratch) / "dashboard.html", STEPS)
    unittest.main()
