import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="it needs qemu-user")


def test_an_old_processor_gives_an_exception_and_no_illegal_instruction():
    script = """if True:
        try:
            import seamcheck
            seamcheck.layout.pad([7, 11], cp=2)
        except Exception as error:
            print("raised:", error)
    """
    command = ["qemu-x86_64", "-cpu", "Nehalem", sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "raised: this build is for x86-64-v3 processors, and this one lacks avx" in done.stdout
