import html
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, repr=False)
class Verdict:
    """One case or file."""

    name: str
    """A descriptor, or a file's path."""
    status: str
    """pass, fail, unsupported, error, known (a listed failure), or refused (a file not judged)."""
    reason: str
    details: Mapping[str, Any]
    """Its whole entry in the JSON report."""

    @property
    def failed(self) -> bool:
        return self.status in ("fail", "error")

    def __repr__(self) -> str:
        return f"{self.status}: {self.name}" + (f" ({self.reason})" if self.reason else "")


@dataclass(frozen=True, repr=False)
class Result:
    """True if something was judged and all of it passed. It prints as the program's report."""

    text: str
    exit_code: int
    report: Mapping[str, Any]
    """The JSON report."""

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    @property
    def summary(self) -> Mapping[str, int]:
        return self.report["summary"]

    @property
    def verdicts(self) -> list[Verdict]:
        return [
            Verdict(entry["name"], entry["status"], entry.get("reason", ""), entry)
            for entry in self.report["cases"]
        ]

    @property
    def failures(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.failed]

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        word, colour = {0: ("Passed", "#1a7f37"), 1: ("Failed", "#cf222e")}.get(
            self.exit_code, ("Not judged", "#9a6700")
        )
        return f'<b style="color:{colour}">{word}</b><pre>{html.escape(self.text)}</pre>'


class WayVerdict(Verdict):
    """One way of the model check. What a failure does not have, and a pass never has, is None."""

    @property
    def module(self) -> str | None:
        """The first module, innermost, whose inputs agree and whose output does not."""
        return self.details["module"]

    @property
    def sequence(self) -> int | None:
        return self.details["sequence"]

    @property
    def position(self) -> int | None:
        return self.details["position"]

    @property
    def cause(self) -> str | None:
        """A stable name, such as `boundaries_ignored`."""
        return self.details["cause"]


class ModelResult(Result):
    @property
    def ways(self) -> dict[str, WayVerdict]:
        return {
            entry["way"]: WayVerdict(entry["name"], entry["status"], entry["reason"], entry)
            for entry in self.report["cases"]
        }
