"""The manual's links resolve, and its samples run. docs/internals/testing.md explains the marks."""

import functools
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("SEAMCHECK_BUILD", "build")
INDEX = ROOT / "docs/README.md"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]

COMPILERS = {
    "c": [*shlex.split(os.environ.get("CC", "cc")), "-xc", "-std=c11"],
    "cpp": [*shlex.split(os.environ.get("CXX", "c++")), "-xc++", "-std=c++20"],
}
PROGRAMS = {"sh", "python", *COMPILERS}
DATA = {"text", "json", "yaml", "toml", "cmake"}
MARK = re.compile(r"<!-- sample: (?:skip, (?P<skip>.+)|exit (?P<exit>\d+)|file (?P<file>\S+)) -->")
EARLIER_COMMAND_FAILED = 99


@dataclass
class Sample:
    place: str
    language: str
    code: str
    exit_code: int
    file: str | None


def name_of(page):
    return str(page.relative_to(ROOT)) if page.is_relative_to(ROOT) else page.name


@functools.cache
def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def links_of(page):
    for token in tokens_of(page):
        for child in token.children or ():
            if target := child.attrGet("href") or child.attrGet("src"):
                yield target


def anchors_of(page):
    """The headings' anchors, as GitHub makes them."""
    tokens, anchors = tokens_of(page), []
    for opening, title in zip(tokens, tokens[1:], strict=False):
        if opening.type == "heading_open":
            text = "".join(child.content for child in title.children).lower()
            anchors.append(re.sub(r"[^\w\- ]", "", text).replace(" ", "-"))
    repeats = [anchors[:i].count(anchor) for i, anchor in enumerate(anchors)]
    return {f"{a}-{n}" if n else a for a, n in zip(anchors, repeats, strict=True)}


def file_of(page, link):
    path = unquote(urlsplit(link).path)
    return (page.parent / path).resolve() if path else page


def broken_links(page):
    for link in links_of(page):
        url, file = urlsplit(link), file_of(page, link)
        if url.scheme:
            continue
        if not file.exists() or (url.fragment and url.fragment not in anchors_of(file)):
            yield link


def samples_of(page):
    """The blocks that are to run. One that would escape without a reason is an error."""
    mark = None
    for token in tokens_of(page):
        place = f"{name_of(page)}:{token.map[0] + 1 if token.map else '?'}"
        assert token.type != "code_block", f"{place}: fence this block, and name its language"
        assert not mark or token.type == "fence", f"{place}: no block follows the mark above"
        if token.type == "html_block" and "sample" in token.content:
            mark = MARK.fullmatch(token.content.strip())
            assert mark, f"{place}: a mark is 'skip, REASON', 'exit CODE' or 'file NAME'"
        elif token.type == "fence":
            marked, mark = mark.groupdict() if mark else {}, None
            if marked.get("skip") or (token.info in DATA and not marked):
                continue
            assert token.info in PROGRAMS or marked.get("file"), f"{place}: unknown language"
            exit_code = int(marked.get("exit") or 0)
            yield Sample(place, token.info, token.content, exit_code, marked.get("file"))


def command_for(sample, folder):
    if sample.language == "sh":
        # The expected exit code is that of the last command alone.
        *earlier, last = re.split(r"(?<!\\)\n", sample.code.strip())
        if sample.exit_code:
            earlier = [f"trap 'exit {EARLIER_COMMAND_FAILED}' ERR", *earlier, "trap - ERR"]
        return ["bash", "-euo", "pipefail", "-c", "\n".join([*earlier, last])]
    source = folder / "sample"
    source.write_text(sample.code, encoding="utf-8")
    if sample.language == "python":
        return [sys.executable, source]
    return [*COMPILERS[sample.language], "-fsyntax-only", "-I", BUILD / "include", source]


def run_samples(page, folder):
    """Runs them in a folder that has what the samples name of a built checkout."""
    for target in (ROOT / "examples", ROOT / "tests"):
        (folder / target.name).symlink_to(target)
    (folder / "build").symlink_to(BUILD)
    program = folder / "bin/seamcheck"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m seamcheck "$@"\n')
    program.chmod(0o755)
    environment = os.environ | {"PATH": f"{program.parent}:{os.environ['PATH']}"}
    for variable in ("PYTHONPATH", "SEAMCHECK_PREFIX"):
        if paths := environment.get(variable):
            environment[variable] = ":".join(map(os.path.abspath, paths.split(":")))

    for sample in samples_of(page):
        if sample.file:
            (folder / sample.file).write_text(sample.code, encoding="utf-8")
            continue
        command = command_for(sample, folder)
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600
        )
        output = done.stdout + done.stderr
        assert done.returncode == sample.exit_code, f"{sample.place}: wrong exit code\n{output}"
        # A sample that shows a failure must not get its exit code from a crash.
        crashed = re.search(r"^(Traceback|ERROR) ", output, re.MULTILINE)
        assert not crashed, f"{sample.place}: crashed\n{output}"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_the_index_lists_every_page():
    listed = {file_of(INDEX, link) for link in links_of(INDEX)}
    assert set(ROOT.glob("docs/**/*.md")) - listed - {INDEX} == set()


@pytest.mark.parametrize("page", [page for page in PAGES if any(samples_of(page))], ids=name_of)
def test_samples_run(page, tmp_path):
    run_samples(page, tmp_path)


def test_broken_links_are_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`: c\n\n[1](#a-b-c) [2](#a) [3](page.md#a-b-c) ![4](gone.png)")
    assert list(broken_links(page)) == ["#a", "gone.png"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```sh\nfalse\ntrue\n```", "wrong exit code"),
        ("<!-- sample: exit 1 -->\n```sh\ntrue\n```", "wrong exit code"),
        ("<!-- sample: exit 1 -->\n```sh\nfalse\nfalse\n```", "wrong exit code"),
        ("<!-- sample: exit 1 -->\n```python\n1 / 0\n```", "crashed"),
        ("```c\nint x = y;\n```", "wrong exit code"),
        ("<!-- sample: skip -->\n```sh\nfalse\n```", "a mark is"),
        ("<!-- sample: exit 1 -->\nText.", "no block follows"),
        ("```bash\nfalse\n```", "unknown language"),
        ("    false", "fence this block"),
    ],
)
def test_broken_samples_are_noticed(text, complaint, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(text)
    with pytest.raises(AssertionError, match=complaint):
        run_samples(page, tmp_path)
