"""What a function supports, and why it is spared the other cases."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.signature import KEY_OFFSETS, signature_of
from .case import Case, is_causal
from .conventions import Conventions

_MOST_CHOICES = 64


def _listed(values: Collection[Any]) -> str:
    return f"in {values}" if isinstance(values, range) else " or ".join(map(str, values))


@dataclass(frozen=True)
class Declaration:
    op: str
    arguments: frozenset[str]
    allowed: Mapping[str, Sequence[Any]]
    """The values that a size, an option or a field of the case may have."""
    where: Callable[[Case], Any] | None
    padded: bool
    strided: bool
    gradients: bool
    refuses_invalid: bool
    deterministic: bool
    max_ranks: int
    uses_torch: bool
    device: str
    conventions: Conventions

    def features(self) -> list[str]:
        """The op's, less the options, optional inputs and key lengths that it cannot learn of."""
        signature = signature_of(self.op)
        inputs = [name for name, spec in signature.inputs.items() if not spec.gradient_of]
        untold = {*inputs, *signature.options, "key_lengths"} - self.arguments - set(self.allowed)
        if "case" in self.arguments:
            untold &= set(inputs)
        if not self.arguments.isdisjoint(KEY_OFFSETS):
            untold.discard("key_lengths")
        return [
            feature
            for feature in signature.features
            if feature.partition(".")[2].partition("=")[0] not in untold
        ]

    def choices(self) -> dict[str, list[str]]:
        """The values that fitting may choose from. Of a long range, some will do."""
        return {
            name: [str(value) for value in values[:: len(values) // _MOST_CHOICES + 1]]
            for name, values in self.allowed.items()
        }

    def objection(self, case: Case) -> str | None:
        """Why a case that needs only its features is unsupported, if it is."""
        if not case.is_valid and not self.refuses_invalid:
            return "it does not promise to refuse invalid input (refuses_invalid)"
        for name, values in self.allowed.items():
            # With one cp rank, every partition is the same.
            if case.value(name) not in values and (name != "partition" or case.cp > 1):
                return f"{name} must be {_listed(values)}"
        if case.layout.ranks > self.max_ranks:
            return f"it runs on at most {self.max_ranks} ranks (max_ranks)"
        if case.is_valid and (reason := self._padding_gap(case)):
            return reason
        verdict = self.where(case) if self.where else True
        if isinstance(verdict, str):
            return verdict
        return None if verdict else "its `where` says no"

    def _padding_gap(self, case: Case) -> str | None:
        layout, conventions = case.layout, self.conventions
        if not (layout.is_padded or case.keys.is_padded):
            lengths = layout.lengths
        elif conventions.padding_as_tokens:
            lengths = layout.padded
            if not self._may_take_padding_for_tokens(case):
                return "padding that is taken for tokens would change the result"
        else:
            lengths = layout.lengths
            tellers = [
                "cu_seqlens_padded" if case.format == "thd" else "seqlens",
                "is_real",
                "case",
            ]
            if not self.padded and self.arguments.isdisjoint(tellers):
                return f"it takes no `{tellers[0]}`, so is given no padding (padded)"
        if conventions.local_offsets and any(n % case.cp for n in [*lengths, *layout.padded]):
            return "offsets that are divided by cp cannot express these lengths"
        return None

    def _may_take_padding_for_tokens(self, case: Case) -> bool:
        signature = signature_of(self.op)
        if case.layout.tail or any(spec.axis == "block" for spec in signature.tensors.values()):
            return False
        if signature.moves_rows:
            return case.parameters.get("padding", "shift") == "shift"
        return is_causal(case)
