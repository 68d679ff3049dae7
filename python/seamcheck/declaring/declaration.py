"""What a function supports, and why it is spared the other cases."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.signature import KEY_OFFSETS, member_of, signature_of
from .case import Case, is_causal
from .conventions import Conventions
from .parameters import WINDOWS

_MOST_CHOICES = 64


def _listed(values: Collection[Any]) -> str:
    return f"in {values}" if isinstance(values, range) else " or ".join(map(str, values))


@dataclass(frozen=True)
class Declaration:
    op: str
    parameters: Mapping[str, str]
    """Our name for each of the function's parameters that is filled."""
    allowed: Mapping[str, Sequence[Any]]
    """The values that a size, an option or a field of the case may have."""
    where: Callable[[Case], Any] | None
    padded: bool
    strided: bool
    gradients: bool
    own_gradients: bool
    """It returns its gradients, which otherwise come from autograd."""
    refuses_invalid: bool
    deterministic: bool
    max_ranks: int
    uses_torch: bool
    device: str
    conventions: Conventions

    @property
    def arguments(self) -> frozenset[str]:
        """All that it is told, by our names."""
        given = self.parameters.values()
        return frozenset(name for ours in given for name in WINDOWS.get(ours, [ours]))

    @property
    def uses_autograd(self) -> bool:
        return self.gradients and not self.own_gradients

    def features(self) -> list[str]:
        """The op's, less those that it cannot learn of, and gradients that it cannot give."""
        signature = signature_of(self.op)
        incoming = signature.incoming_gradients
        inputs = [name for name in signature.inputs if self.own_gradients or name not in incoming]
        untold = {*inputs, *signature.options, "key_lengths"} - self.arguments - set(self.allowed)
        if "case" in self.arguments:
            untold &= {*inputs, *signature.additions}  # It may never have heard of those.
        if "x0" in signature.inputs and self.arguments.isdisjoint(["x0", "dxt"]):
            untold |= {"xt", "dxt"}
        if not self.arguments.isdisjoint(KEY_OFFSETS):
            untold.discard("key_lengths")
        has_gradients = self.uses_autograd or (self.gradients and self.arguments & incoming.keys())
        return [
            feature
            for feature in signature.features
            if member_of(feature) not in untold and (has_gradients or feature != "gradients")
        ]

    def choices(self) -> dict[str, list[str]]:
        """The values that fitting may choose from. Of a long range, some will do."""
        return {
            name: [str(value) for value in values[:: len(values) // _MOST_CHOICES + 1]]
            for name, values in self.allowed.items()
        }

    def objection(self, case: Case, views: Collection[str]) -> str | None:
        """Why a case that needs only its features is unsupported, if it is.

        `views` names the case's tensors that are not dense.
        """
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
        incoming = signature_of(self.op).incoming_gradients
        if views and not self.strided and incoming.keys().isdisjoint(views):
            return "it takes dense inputs only (strided)"
        if case.gradients and self.uses_autograd and "int" in case.dtype:
            return f"autograd gives no gradients in {case.dtype}"
        has_window = case.parameters.get("window_left", -1) >= 0
        if has_window and "sliding_window" in self.parameters.values() and not case.causal:
            return "libraries disagree on what sliding_window means without a causal mask"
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
        # A convolution's cache would hold the padding, in place of the last tokens.
        return is_causal(case) and case.extras.isdisjoint(["xt", "dxt"])
