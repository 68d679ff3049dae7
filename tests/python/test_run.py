"""From a function to a verdict, with NumPy alone."""

import os
import re
import subprocess

import numpy as np
import pytest

import seamcheck
from seamcheck.core.library import program
from seamcheck.running.run import environment

ROLL = """
    import numpy as np
    import seamcheck

    FILL = {fill}

    def shifted(x):
        return np.concatenate([x[:, 1:], np.full_like(x[:, :1], FILL)], axis=1)

    @seamcheck.implements("roll", arrays="numpy")
    def roll(x):
        return shifted(x)
"""


def numpy_roll(**declared):
    return seamcheck.implements("roll", arrays="numpy", **declared)


def statuses(result):
    return [verdict.status for verdict in result.verdicts]


def test_a_sound_function_passes_on_what_its_parameters_allow():
    @numpy_roll(formats=["thd"])
    def roll(x, cu_seqlens, cu_seqlens_padded, shift, fill):
        y = np.full_like(x, fill)
        for start, length in zip(cu_seqlens_padded, np.diff(cu_seqlens), strict=False):
            for position in range(max(shift, 0), min(int(length), int(length) + shift)):
                y[start + position] = x[start + position - shift]
        return y

    result = seamcheck.run(roll)
    assert result.ok and result.summary["pass"] >= 200, result
    assert not any("padding=shift" in v.name for v in result.verdicts if v.status == "pass")


def test_the_matrix_is_fitted_to_a_narrow_function():
    @seamcheck.implements("attention", dtypes="bf16", causal=True, d=[64, 128], arrays="numpy")
    def narrow(q, k, v):
        raise AssertionError

    cases = [case for case in seamcheck.list_cases(narrow) if "expect=refuse" not in case]
    assert len(cases) >= 200
    for case in cases:
        words = dict(word.split("=") for word in case.split()[1:])
        assert (words["format"], words["dtype"], words["causal"]) == ("bshd", "bf16", "1")
        assert words["d"] in ("64", "128") and not words.keys() & {"padded", "scale", "lens_k"}
    assert any(" cp=2" in case for case in seamcheck.list_cases(narrow, require="cp=2"))


def test_a_predicate_is_fitted_too_and_its_reason_is_the_one_given():
    def declare(where):
        declared = seamcheck.implements("attention", dtypes="bf16", where=where, arrays="numpy")
        return declared(lambda q, k, v: q)

    def valid(function):
        cases = seamcheck.list_cases(function, tier="smoke")
        return [case for case in cases if "expect=refuse" not in case]

    cases = valid(declare(lambda case: case.d == 128))
    assert all(" d=128" in case for case in cases)
    assert len(cases) >= 0.9 * len(valid(declare(None)))
    result = seamcheck.run(declare(lambda case: "needs a licence"), tier="smoke")
    assert {v.reason for v in result.verdicts if "refuse" not in v.name} == {"needs a licence"}


def test_the_package_and_the_program_give_one_answer(python, tmp_path):
    arguments = ["list", "--backend", "good.py:roll", "--tier", "smoke"]
    code, text = python("-m", "seamcheck", *arguments, files={"good.py": ROLL.format(fill=0)})
    own = subprocess.run(
        [program(), *arguments], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert (code, text) == (0, own.stdout)
    assert text.splitlines() == seamcheck.list_cases(numpy_roll()(lambda x: x), tier="smoke")


def test_predicates_and_lists_decline_cases():
    @numpy_roll(dtypes=[np.float32], c=range(1, 3), where=lambda case: case.c == 1 or "<too wide>")
    def roll(x):
        if x.shape[1] == 5:
            raise seamcheck.Unsupported("five")
        return np.zeros_like(x)

    cases = ["dtype=fp32 lens=1", "dtype=fp16", "dtype=fp32 lens=1 c=2", "dtype=fp32 lens=5"]
    result = seamcheck.run(roll, cases=[f"roll format=bshd {case}" for case in cases])
    assert [v.reason for v in result.verdicts] == ["", "dtype must be fp32", "<too wide>", "five"]
    assert "&lt;too wide&gt;" in result._repr_html_()
    assert not seamcheck.run(roll, cases="roll format=thd")
    assert seamcheck.run(roll, cases="roll format=thd", require="format=thd").exit_code == 1


def test_a_strided_function_gets_the_views_of_the_case():
    def roll(x, dy):
        return {"y": shift(x, -1), "dx": shift(dy, 1)}

    def shift(rows, by):
        moved = np.roll(rows, by, axis=1)
        moved[:, 0 if by > 0 else -1] = 0
        return moved

    def blind_roll(x, dy):
        def as_dense(a):
            return np.lib.stride_tricks.as_strided(a, strides=a.copy().strides)

        return roll(as_dense(x), as_dense(dy))

    kinds = ["dense", "strided", "fused", "broadcast"]
    cases = [f"roll format=bshd dtype=bf16 lens=5,5 c=3 grad=1 memory={kind}" for kind in kinds]
    for function, strided, expected in [
        (roll, True, ["pass"] * 4),
        (blind_roll, True, ["pass"] + ["fail"] * 3),
        (blind_roll, False, ["pass"] + ["unsupported"] * 3),
    ]:
        declared = numpy_roll(strided=strided)(function)
        assert statuses(seamcheck.run(declared, cases=cases)) == expected
        assert any("memory=broadcast" in case for case in seamcheck.list_cases(declared)) == strided


def test_reports_never_name_the_temporary_copy_of_a_function(tmp_path):
    files = {"html": tmp_path / "report.html", "junit": tmp_path / "report.xml"}
    result = seamcheck.run(numpy_roll()(lambda x: x), cases="roll format=bshd lens=4", **files)
    for text in [result.text, str(result.report), *(path.read_text() for path in files.values())]:
        assert "FILE.py:" in text and "shipped_function" not in text


def test_an_exception_a_crash_or_a_wrong_shape_costs_one_case():
    @numpy_roll()
    def roll(x):
        if x.shape[1] == 2:
            raise KeyError("two")
        if x.shape[1] == 3:
            os._exit(9)
        return np.zeros((1, 1, 1))

    result = seamcheck.run(roll, cases=[f"roll format=bshd lens={n}" for n in (2, 3, 4, 1)])
    assert statuses(result) == ["error", "error", "error", "pass"]
    assert "KeyError: 'two'" in result.verdicts[0].reason
    assert "should be (1, 4, 1)" in result.verdicts[2].reason


def test_invalid_cases_go_to_those_that_promise_to_refuse_them():
    def partition(x, rank, cp):
        if x.shape[1] == 6:
            raise ValueError("no multiple")
        return x

    cases = [f"partition format=bshd lens={n} padded={n} cp=2 expect=refuse" for n in (6, 10)]
    for promise, expected in [(True, ["pass", "fail"]), (False, ["unsupported"] * 2)]:
        declare = seamcheck.implements("partition", arrays="numpy", refuses_invalid=promise)
        assert statuses(seamcheck.run(declare(partition), cases=cases)) == expected


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: seamcheck.implements("rol"), "Did you mean 'roll'"),
        (lambda: seamcheck.implements("roll", dtype=["bf16"]), "Did you mean 'dtypes'"),
        (lambda: seamcheck.implements("roll")(lambda x, cu_seqlen: x), "Did you mean 'cu_seqlens'"),
        (lambda: seamcheck.implements("attention")(lambda q, k: q), "`v`"),
        (lambda: seamcheck.Conventions(gate="exp"), "linear"),
        (lambda: seamcheck.run(lambda x: x), "implements"),
        (lambda: seamcheck.run(numpy_roll()(lambda x: x), tier="smok"), "smoke"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises(seamcheck.InvalidInput, match=words):
        mistake()


def test_a_function_of_a_notebook_or_a_script(python):
    code = "if True:" + ROLL.format(fill=0) + "    print(seamcheck.run(roll, tier='smoke').ok)"
    assert python("-c", code) == (0, "True\n")
    assert python("script.py", files={"script.py": code}) == (0, "True\n")
    # This one cannot be pickled, so the worker imports the script as far as its call of run.
    locked = code.replace("FILL = 0", "FILL, LOCK = 0, __import__('threading').Lock()")
    locked = locked.replace("return shifted(x)", "return LOCK and shifted(x)")
    assert python("locked.py", files={"locked.py": locked}) == (0, "True\n")
    assert "move the function to a file" in python("-c", locked)[1]


def test_the_command_takes_a_python_backend(python):
    files = {"good.py": ROLL.format(fill=0), "bad.py": ROLL.format(fill=1), "broken.py": "1 / 0"}

    def run(backend):
        case = "roll format=bshd lens=4"
        return python("-m", "seamcheck", "run", "--backend", backend, "--case", case, files=files)

    assert run("good.py:roll")[0] == 0
    assert run("bad.py:roll")[0] == 1
    for backend, words in [
        ("good.py:rol", "Did you mean 'roll'"),
        ("good.py:shifted", "implements"),
        ("absent.py:roll", "no Python file"),
        ("broken.py:roll", "ZeroDivisionError"),
    ]:
        code, text = run(backend)
        assert code == 2 and words in text


def test_the_matrix_as_pytest_tests(python):
    tail = "    test_roll = seamcheck.as_tests(roll)\n"
    files = {f"test_{fill}.py": ROLL.format(fill=fill) + tail for fill in (0, 1)}
    code, text = python("-m", "pytest", "-v", "test_0.py", files=files)
    assert code == 0 and "test_roll[roll format=bshd" in text and " passed" in text
    code, text = python("-m", "pytest", "test_1.py")
    assert code == 1 and "Smallest failing case: roll" in text


def test_pytest_needs_evidence_and_its_ids_are_descriptors(python):
    declining = """
        import seamcheck

        @seamcheck.implements("gdn", arrays="numpy")
        def gdn(q, k, v, g, beta, case):
            raise seamcheck.Unsupported("needs a licence")

        test_gdn = seamcheck.as_tests(gdn)
    """
    code, text = python("-m", "pytest", "-v", "test_a.py", files={"test_a.py": declining})
    assert code == 1 and "a skip is no pass" in text and "1 failed" in text, text
    ids = re.findall(r"^test_a.py::test_gdn\[(.*)\] ", text, re.MULTILINE)
    assert max(map(len, ids)) > 100 and all(id.startswith("gdn ") for id in ids)


def test_known_failures(python, tmp_path):
    tail = "    test_roll = seamcheck.as_tests(roll, where='grad=0', known='known.txt')\n"
    files = {f"test_{fill}.py": ROLL.format(fill=fill) + tail for fill in (0, 1)}
    code, text = python("-m", "pytest", "test_1.py", files={**files, "known.txt": "roll # fill"})
    assert code == 0 and " xfailed" in text, text
    code, text = python("-m", "pytest", "test_0.py")
    assert code == 1 and "take them off the list" in text and "1 failed" in text, text

    x, known = np.array([[1, 2]]), tmp_path / "new.txt"
    seamcheck.save(tmp_path / "a.h5", "roll", x=x, y=x)
    assert seamcheck.check(tmp_path / "a.h5", known=known, update_known=True).summary["known"] == 1
    assert statuses(seamcheck.check(tmp_path / "a.h5", known=known)) == ["known"]
