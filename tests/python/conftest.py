import functools
import re
import subprocess
import sys
import textwrap

import pytest

pytest.register_assert_rewrite("dumps")

# These lines come only on a slow machine.
PROGRESS = re.compile(r"^seamcheck: (no verdict yet|\d+ of \d+ judged).*\n", re.MULTILINE)


@pytest.fixture
def python(tmp_path):
    """Runs the interpreter in an empty folder, after writing `files` there."""

    def run(*arguments, files=()):
        for name, text in dict(files).items():
            (tmp_path / name).write_text(textwrap.dedent(text))
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        return done.returncode, done.stdout + PROGRESS.sub("", done.stderr)

    return run


@pytest.fixture
def check(tmp_path):
    """Puts a changed dump to `seamcheck check`."""
    from dumps import check_changed

    return functools.partial(check_changed, tmp_path / "a dump, 试验.h5")
