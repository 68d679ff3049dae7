"""Rules on #include lines that no single build would notice."""

import graphlib
import re
import unittest
from collections import defaultdict
from pathlib import Path, PurePath

ROOT = Path(__file__).parents[2]
FOLDERS = "app bench cases core golden harness optimized python reference tests".split()  # noqa: SIM905
SOURCES = {
    path.relative_to(ROOT): path.read_text()
    for folder in FOLDERS
    for path in sorted((ROOT / folder).rglob("*"))
    if path.suffix in {".c", ".h", ".cpp", ".hpp", ".cu", ".cuh", ".def"}
}


def includes(text):
    return [PurePath(name) for name in re.findall(r'^#include "(.+/.+)"', text, re.MULTILINE)]


def sides(source, header):
    """The two folders that an include joins, where their paths part.

    For a/b/x.cpp and a/c/d/y.hpp they are a/b and a/c. A folder's own files count as one more
    child of it, so for a/x.cpp and a/c/y.hpp they are a and a/c.
    """
    ours, theirs = source.parent.parts, header.parent.parts
    depth = 1
    while ours[:depth] == theirs[:depth]:
        depth += 1
    return "/".join(ours[:depth]), "/".join(theirs[:depth])


def cycles(sources):
    """Each ring of folders that include one another, as the includes that make it."""
    levels = defaultdict(lambda: defaultdict(dict))
    for source, text in sources.items():
        for header in includes(text):
            if header.parent != source.parent:
                ours, theirs = sides(source, header)
                parent = PurePath(max(ours, theirs, key=lambda side: side.count("/"))).parent
                levels[parent][ours].setdefault(theirs, f"{source} includes {header}")
    found = []
    for graph in levels.values():
        while True:
            try:
                graphlib.TopologicalSorter(graph).prepare()
                break
            except graphlib.CycleError as error:
                ring = error.args[1]
                found.append([graph[b].pop(a) for a, b in zip(ring, ring[1:], strict=False)])
    return found


class Includes(unittest.TestCase):
    def test_no_folders_include_each_other(self):
        found = cycles(SOURCES)
        self.assertFalse(found, "".join("\n\n" + "\n".join(ring) for ring in found))

    def test_each_kind_of_cycle_is_found(self):
        for pairs, count in [
            ("a/x>b/y b/y>c/z a/p/x>a/y a/p/x>a/q/y", 0),
            ("a/x>b/y b/z>a/x", 1),
            ("a/x>b/y b/y>c/z c/z>a/w", 1),
            ("a/x>a/p/y a/p/z>a/w", 1),
            ("a/p/r/x>a/q/y a/q/s/z>a/p/w", 1),
        ]:
            sources = defaultdict(str)
            for source, header in (pair.split(">") for pair in pairs.split()):
                sources[PurePath(source)] += f'#include "{header}"\n'
            self.assertEqual(len(cycles(sources)), count, pairs)

    def test_includes_resolve_in_a_fresh_checkout(self):
        headers = {header for text in SOURCES.values() for header in includes(text)}
        self.assertGreater(len(headers), 100)
        self.assertEqual(headers - SOURCES.keys(), set())

    def test_fmt_join_comes_from_the_header_that_has_it_since_fmt_11(self):
        users = [path for path, text in SOURCES.items() if "fmt::join" in text]
        self.assertEqual([path for path in users if "<fmt/ranges.h>" not in SOURCES[path]], [])


if __name__ == "__main__":
    unittest.main()
