"""What a function supports, and why it is spared the other cases."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ._case import Case, changed_options, is_causal
from ._conventions import Conventions
from ._signature import KEY_OFFSETS, signature_of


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

    def objection(self, case: Case) -> str | None:
        """Why the case is unsupported, if it is."""
        if case.op != self.op:
            return f"it implements {self.op}"
        if not case.is_valid and not self.refuses_invalid:
            return "it does not promise to refuse invalid input (refuses_invalid)"
        for name, values in self.allowed.items():
            # With one cp rank, every partition is the same.
            if case.value(name) not in values and (name != "partition" or case.cp > 1):
                return f"{name} must be {_listed(values)}"
        if case.layout.ranks > self.max_ranks:
            return f"it runs on at most {self.max_ranks} ranks (max_ranks)"
        if case.is_valid and (untold := self.untold(case)):
            return f"it takes no `{untold[0].replace('lens_k', 'seqlens_k')}`"
        if case.is_valid and (reason := self._padding_gap(case)):
            return reason
        verdict = self.where(case) if self.where else True
        if isinstance(verdict, str):
            return verdict
        return None if verdict else "its `where` says no"

    def untold(self, case: Case) -> list[str]:
        """The options, optional inputs and key lengths of the case that it cannot learn of."""
        signature = signature_of(self.op)
        told = self.arguments | set(case.parameters if "case" in self.arguments else self.allowed)
        # These change nothing here.
        if not any("topk" in spec.dims for spec in signature.outputs.values()):
            told |= {"topk"}
        if not case.key_layout:
            told |= {"align"}
        optional = [name for name, spec in signature.inputs.items() if not spec.gradient_of]
        needed = [*changed_options(case), *case.extras.intersection(optional)]
        if case.key_layout and self.arguments.isdisjoint([*KEY_OFFSETS, "case"]):
            needed.append("lens_k")
        return [name for name in needed if name not in told]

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
