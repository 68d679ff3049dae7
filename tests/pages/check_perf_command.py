"""`seamcheck perf` from a shell: its exit codes, and the files that it leaves."""

import json
import os
import shlex
import subprocess
import tempfile
import unittest
from pathlib import Path

from driver import seamcheck, write_results

STEADY = {name: (1, {}) for name in "vwxyz"}
# A program that reports the times in a file.
REPLAY = """replay() { cp "$1" "${2#*=}"; }; replay """


class PerfCommand(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory(prefix="seamcheck perf ")
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)
        self.write("old", {"op": (1, {})})
        self.write("again", {"op": (1.001, {})})
        self.write("slow", {"op": (1.2, {})})
        self.write("elsewhere", {"op": (1, {})}, card="B")

    def write(self, name, benchmarks, card="A"):
        write_results(self.folder / f"{name}.json", benchmarks | STEADY, card=card)

    def expect(self, code, words, arguments):
        result = seamcheck("perf", *shlex.split(arguments), cwd=self.folder)
        self.assertEqual(result.returncode, code, result.stdout + result.stderr)
        self.assertIn(words, result.stdout + result.stderr)
        return result.stdout

    def test_compares_files(self):
        self.expect(1, "+20.0%", "compare old.json slow.json --markdown comment.md")
        self.assertIn("**slower**", (self.folder / "comment.md").read_text(encoding="utf-8"))
        self.expect(0, "1 faster", "compare slow.json old.json")
        self.expect(0, "no regression", "compare old.json slow.json --threshold 25%")

    def test_gives_no_green_without_evidence(self):
        self.write("wrong", {"op": (1, {"error_over_limit": 400})})
        self.expect(1, "error_over_limit is 400", "compare old.json wrong.json")
        self.write("fewer", {})
        self.expect(1, "1 vanished", "compare old.json fewer.json")
        self.expect(0, "1 within", "compare old.json fewer.json --only 'v*'")
        self.expect(2, "No benchmark has", "compare old.json fewer.json --only nothing")
        for name, nanoseconds in [("once", 1), ("tripled", 3)]:
            rows = [{"name": "op", "real_time": nanoseconds}]
            (self.folder / name).write_text(json.dumps({"benchmarks": rows}), encoding="utf-8")
        self.expect(2, "at least 3 repetitions", "compare once tripled")
        self.expect(2, "same measurement", "compare old.json old.json")

    def test_accepts_what_the_history_lists(self):
        self.expect(0, "", "add old.json")
        self.expect(1, "  def op # why", "compare perf-history slow.json --commit def")
        (self.folder / "perf-history/accepted.txt").write_text("def op # why", encoding="utf-8")
        for command in [
            "compare perf-history slow.json",
            "compare old.json slow.json --history perf-history",
            f"ab '{REPLAY} old.json' '{REPLAY} slow.json' --history perf-history",
        ]:
            self.expect(0, "1 accepted", f"{command} --commit def")
            self.expect(1, "1 slower", f"{command} --commit another")

    def test_a_revision_that_no_line_could_name_is_asked_for(self):
        programs = f"ab '{REPLAY} old.json' '{REPLAY} slow.json'"
        self.expect(1, "--commit COMMIT", programs)
        self.expect(1, "  def op # why", f"{programs} --commit def")

    def test_ab_names_the_program_that_failed(self):
        good, crash = f"'{REPLAY} old.json\n'", "'echo no memory; exit 3; :'"
        self.expect(0, "6 pairs", f"ab {good} {good}")
        self.expect(1, "NEW: ended with status 3, after: no memory", f"ab {good} {crash}")
        self.expect(2, "OLD ended with status 3", f"ab {crash} {good}")
        self.expect(2, "cannot start './absent'", f"ab {good} ./absent")
        self.expect(2, "wrote no results", f"ab {good} true")
        self.expect(2, "--seconds", f"ab {good} {good} --seconds 0")

    def test_ab_leaves_no_process_behind(self):
        fifo = self.folder / "fifo"
        os.mkfifo(fifo)
        hang = "sleep 600 >fifo; :"
        for seconds in (5, 600):
            command = [os.environ["SEAMCHECK"], "perf", "ab", hang, hang, f"--seconds={seconds}"]
            environment = os.environ | {"TMPDIR": str(self.folder)}
            with subprocess.Popen(command, cwd=self.folder, env=environment) as gate:
                with fifo.open("rb") as pipe:
                    if seconds == 600:
                        gate.kill()
                    self.assertEqual(pipe.read(), b"")  # Returns once `sleep` is gone.
                self.assertEqual(gate.wait(), 2 if seconds == 5 else -9)

    @unittest.skipUnless("SAMPLE_BENCHMARKS" in os.environ, "Google Benchmark is missing")
    def test_ab_filters_a_real_program(self):
        # The program runs, but its times are replaced, so that the verdict is certain.
        (self.folder / "fixed.sh").write_text(
            """"$SAMPLE_BENCHMARKS" --benchmark_min_time=0.0001 "$@"
            sed -i -E 's/"real_time": [^,]*/"real_time": 1/' "${1#*=}"
            """,
            encoding="utf-8",
        )
        self.expect(0, "20 within threshold", "ab 'sh fixed.sh' 'sh fixed.sh'")

    def test_replaces_only_its_own_outputs(self):
        self.expect(0, "", "add old.json")
        output = self.folder / "output"
        for good, bad in [
            ("perf compare old.json again.json --markdown", "perf compare old.json no --markdown"),
            (
                f"perf ab '{REPLAY} old.json' '{REPLAY} old.json' --markdown",
                "perf ab no no --markdown",
            ),
            ("perf export old.json -o", "perf export absent.json -o"),
            ("perf dashboard --chart-library chart.js -o", "perf dashboard absent -o"),
            ("faults --list --json", "faults no-such-fault --json"),
        ]:
            with self.subTest(good):
                (self.folder / "chart.js").write_text("// Chart", encoding="utf-8")
                mine = (self.folder / "old.json").read_bytes()
                output.write_bytes(mine)

                def run(command, *more):
                    words = [*shlex.split(command), "output", *more]
                    return seamcheck(*words, cwd=self.folder).returncode

                self.assertEqual((run(good), output.read_bytes()), (2, mine))
                self.assertEqual([run(good, "--force"), run(good), run(bad)], [0, 0, 2])
                self.assertFalse(output.exists())

    def test_refuses_other_hardware_unless_it_is_named(self):
        self.expect(2, "different hardware", "compare old.json elsewhere.json")
        self.expect(0, "no regression", "compare old.json elsewhere.json --hardware rig")

    def test_compares_with_a_history(self):
        self.expect(0, "stored 6 benchmarks", "add old.json --commit abc")
        self.expect(0, "already had", "add old.json --commit abc")
        self.expect(2, "no other run", "compare perf-history old.json")
        self.expect(0, "no regression", "compare perf-history again.json")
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
        self.assertEqual([row["real_time"] for row in exported["benchmarks"]], [1e6] * 6)
        self.assertEqual(exported["context"]["caches"], [])
        self.expect(2, "is an input", "export old.json -o ./old.json")


if __name__ == "__main__":
    unittest.main()
