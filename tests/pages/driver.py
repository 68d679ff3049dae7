"""Runs the seamcheck command, and scripts inside its pages in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

SKIPPED = 77
HOSTILE = '</script><!--<img src=x onerror="window.injected=1">&amp;\u2028\'"\\'

# Runs after the page's own scripts. STEPS is the body of a function that returns what it saw.
PROBE = """<script>
const all = (query) => [...document.querySelectorAll(query)];
const texts = (query) => all(query).map((node) => node.textContent);
const cells = (query) => all(query).map((row) => [...row.cells].map((cell) => cell.textContent));
function enter(id, value) {
  document.getElementById(id).value = value;
  document.getElementById(id).dispatchEvent(new Event("input"));
}
const seen = (() => { STEPS })();
seen.injected = Boolean(window.injected || document.querySelector("img"));
document.body.replaceChildren(Object.assign(document.createElement("output"),
                                            { textContent: JSON.stringify(seen) }));
</script>"""


def skip(reason):
    print(f"Skipped: {reason}")
    sys.exit(SKIPPED)


def seamcheck(*arguments, cwd=None):
    command = [os.environ["SEAMCHECK"], *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def find_browser():
    for name in ("chromium", "chromium-browser", "google-chrome"):
        if path := shutil.which(name):
            return path
    return skip("no Chromium found, so the page is untested")


def inspect(page: Path, steps: str):
    """Opens a copy of the page and runs `steps` in it. Anything on the console is a failure."""
    probed = page.with_name("probed.html")
    head, _, tail = page.read_text(encoding="utf-8").rpartition("</body>")
    probed.write_text(head + PROBE.replace("STEPS", steps) + tail, encoding="utf-8")
    flags = [
        "--headless",
        "--no-sandbox",  # Chromium's sandbox cannot start as root, as in CI containers
        "--disable-gpu",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--enable-logging=stderr",
        "--window-size=1300,1000",
        f"--user-data-dir={page.parent / 'profile'}",
        "--dump-dom",
    ]
    browser = subprocess.run(
        [find_browser(), *flags, probed.as_uri()],
        capture_output=True,
        encoding="utf-8",
        timeout=300,
        check=True,
    )
    console = [line for line in browser.stderr.splitlines() if ":CONSOLE" in line]
    assert not console, "\n".join(console)
    output = re.search("<output>(.*)</output>", browser.stdout, re.DOTALL)
    assert output, "the probe did not run"
    return json.loads(html.unescape(output[1]))


def write_results(path: Path, benchmarks, **context):
    """Writes made-up Google Benchmark JSON from {name: (milliseconds or None, counters)}."""
    rows = []
    for name, (time, counters) in benchmarks.items():
        if time is None:
            rows.append({"name": name, "error_occurred": True, "error_message": HOSTILE})
            continue
        for wobble in (0.99, 0.995, 1, 1.005, 1.01):
            rows.append({"name": name, "real_time": time * wobble, "time_unit": "ms", **counters})
    path.write_text(json.dumps({"context": context, "benchmarks": rows}), encoding="utf-8")
    return path
