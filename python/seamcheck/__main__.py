"""The `seamcheck` command of the Python package: the C++ program, and `convert`."""

import argparse
import ast
import dataclasses
import os
import signal
import sys
from typing import Any

from . import _torchrun
from ._conventions import Conventions
from ._errors import InvalidInput
from ._files import convert
from ._library import program
from ._loading import load_target
from ._run import case_flags, default_timeout, environment, list_cases


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


def _convert(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "seamcheck convert", description="Turn a .pt, .safetensors or .npz dump into a case file"
    )
    parser.add_argument("source")
    parser.add_argument("target")
    parser.add_argument(
        "settings",
        nargs="*",
        type=_pair,
        metavar="NAME=VALUE",
        help="the op, options, offsets and conventions, as in op=attention causal=1 heads_first=1",
    )
    parser.add_argument(
        "--rename",
        action="append",
        default=[],
        type=_pair,
        metavar="THEIRS=OURS",
        help="with nothing after the =, leaves that entry out",
    )
    options = parser.parse_intermixed_args(arguments)
    values = {name: _literal(text) for name, text in options.settings}
    fields = [field.name for field in dataclasses.fields(Conventions)]
    conventions = Conventions(**{name: values.pop(name) for name in fields if name in values})
    names = {theirs: ours or None for theirs, ours in options.rename}
    convert(options.source, options.target, names=names, conventions=conventions, **values)
    print(f"Wrote {options.target}")
    return 0


def _peek(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--backend", "--tier", "--case", "--require", "--timeout"):
        parser.add_argument(flag, default="")
    return parser.parse_known_args(arguments)[0]


def _dispatch(arguments: list[str]) -> int:
    if arguments[:1] == ["convert"]:
        return _convert(arguments[1:])
    command = [program(), *arguments]
    flags = _peek(arguments)
    if ".py:" in flags.backend and arguments[0] in ("run", "shrink"):
        function = load_target(flags.backend)
        if not flags.timeout and (timeout := default_timeout(function)):
            command.append(f"--timeout={timeout}")
        if arguments[0] == "run" and not flags.case:
            tier = flags.tier or "standard"
            command += case_flags(list_cases(function, tier=tier, require=flags.require or None))
        if _torchrun.is_active():
            job = _torchrun.Job(function)
            return job.share(lambda: job.run_judge(command, environment()))
    if arguments in (["--help"], ["-h"]):
        print("Also: seamcheck convert --help, for .pt, .safetensors and .npz dumps")
    sys.stdout.flush()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that.
    os.execve(command[0], command, environment())


def main() -> None:
    try:
        sys.exit(_dispatch(sys.argv[1:]))
    except InvalidInput as error:
        print(f"seamcheck: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
