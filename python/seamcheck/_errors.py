class InvalidInput(ValueError):
    """The caller's input breaks a rule. The message names the cause."""


class Unsupported(Exception):
    """An implementation may raise this, on every rank alike, for a case that it does not serve."""
