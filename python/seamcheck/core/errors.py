import traceback


class InvalidInput(ValueError):
    """The caller's input breaks a rule. The message names the cause."""


class Unsupported(Exception):
    """An implementation may raise this, on every rank alike, for a case that it does not serve."""


class WrongResult(Exception):
    """An implementation returned, but not what it should."""


def describe_exception(error: BaseException) -> str:
    """The exception and the line that raised it."""
    text = f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"
    frames = traceback.extract_tb(error.__traceback__)
    return f"{text} (at {frames[-1].filename}:{frames[-1].lineno})" if frames else text
