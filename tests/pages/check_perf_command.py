"""`seamcheck perf` from a shell: its exit codes, and the files that it leaves."""

import json
import tempfile
import unittest
from pathlib import Path

from driver import seamcheck, write_results


class PerfCommand(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory(prefix="seamcheck perf ")
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)
        for name, time, card in [("old", 1, "A"), ("slow", 1.2, "A"), ("elsewhere", 1, "B")]:
            write_results(self.folder / f"{name}.json", {"op": (time, {})}, card=card)

    def expect(self, code, words, arguments):
        result = seamcheck("perf", *arguments.split(), cwd=self.folder)
        self.assertEqual(result.returncode, code, result.stderr)
        self.assertIn(words, result.stderr if code == 2 else result.stdout)
        return result.stdout

    def test_compares_files(self):
        self.expect(1, "+20.0%", "compare old.json slow.json --markdown comment.md")
        self.assertIn("**slower**", (self.folder / "comment.md").read_text(encoding="utf-8"))
        self.expect(0, "1 faster", "compare slow.json old.json")
        self.expect(0, "no regression", "compare old.json slow.json --threshold 25%")

    def test_refuses_other_hardware_unless_it_is_named(self):
        self.expect(2, "different hardware", "compare old.json elsewhere.json")
        self.expect(0, "no regression", "compare old.json elsewhere.json --hardware rig")

    def test_compares_with_a_history(self):
        self.expect(0, "stored 1 benchmark", "add old.json --commit abc")
        self.expect(0, "already had", "add old.json --commit abc")
        self.expect(0, "same measurement", "compare perf-history old.json")
        self.expect(1, "abc", "compare perf-history slow.json")
        self.expect(2, "no run on this hardware", "compare perf-history elsewhere.json")

    def test_stores_nothing_if_any_file_is_bad(self):
        self.expect(2, "absent.json", "add old.json absent.json")
        self.expect(2, "not a report", "add old.json --conformance slow.json")
        self.expect(2, "--date", "add old.json --date soon")
        self.assertFalse((self.folder / "perf-history").exists())

    def test_refuses_bad_flags(self):
        self.expect(2, "--threshold", "compare old.json slow.json --threshold=-1")
        self.expect(2, "--significance", "compare old.json slow.json --significance 5")
        self.expect(2, "not a folder", "compare old.json slow.json --baseline abc")
        self.expect(2, "not Chart.js", "dashboard --chart-library old.json")

    def test_exports_medians_and_spares_its_input(self):
        exported = json.loads(self.expect(0, "", "export old.json"))
        self.assertEqual([row["real_time"] for row in exported["benchmarks"]], [1e6])
        self.assertEqual(exported["context"]["caches"], [])
        self.expect(2, "is an input", "export old.json -o ./old.json")


if __name__ == "__main__":
    unittest.main()
