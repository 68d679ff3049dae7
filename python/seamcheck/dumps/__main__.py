"""The work of `seamcheck convert`: SOURCE TARGET FORCE, then triples of KIND, NAME and VALUE."""

import ast
import dataclasses
import sys
from typing import Any

from ..core.errors import InvalidInput
from ..declaring.conventions import Conventions
from .files import convert


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


def main(source: str, target: str, force: str, *words: str) -> None:
    triples = list(zip(words[::3], words[1::3], words[2::3], strict=True))
    values = {name: _literal(text) for kind, name, text in triples if kind == "set"}
    names = {theirs: ours or None for kind, theirs, ours in triples if kind == "rename"}
    fields = [field.name for field in dataclasses.fields(Conventions)]
    conventions = Conventions(**{name: values.pop(name) for name in fields if name in values})
    for name in values.keys() & {"source", "target", "names", "conventions", "force"}:
        raise InvalidInput(f"{name} is no setting; --help lists the flags")
    convert(source, target, names=names, conventions=conventions, force=bool(force), **values)
    print(f"Wrote {target}")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except InvalidInput as error:
        print(f"seamcheck: {error}", file=sys.stderr)
        sys.exit(2)
