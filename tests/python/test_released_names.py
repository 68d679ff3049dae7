"""Users' programs depend on these names. Add to the lists, and never take from them."""

import dataclasses
import inspect
import operator

import pytest

import seamcheck

# Those that may be given by position, in order, and those that must be named.
PARAMETERS = {
    "implements": (
        "op",
        "formats dtypes cp sp partitions where padded gradients refuses_invalid deterministic "
        "max_ranks arrays device conventions",
    ),
    "run": ("function", "tier cases where seed require timeout jobs junit html"),
    "as_tests": ("function", "tier where seed require timeout"),
    "list_cases": ("of", "tier where seed require"),
    "check": ("", "sample junit html"),
    "capture": ("function op folder", "call name names values conventions"),
    "save": ("path op", "conventions"),
    "convert": ("source target op", "names conventions"),
    "load": ("path", ""),
    "golden_files": ("", ""),
    "layout.pad": ("lengths", "format cp sp partition"),
    "reference.evaluate": ("op", ""),
    "Layout": ("lengths padded format cp sp partition tail", ""),
    "Conventions": (
        "",
        "heads_first tokens_last batch_axis local_offsets padding_as_tokens lse_heads_first "
        "lse_base state gate beta blocks accumulate finite_padding zero_padding reduces_gradients",
    ),
}

MEMBERS = {
    "Case": "op dtype layout key_layout parameters extras gradients deterministic is_valid "
    "ignored_offsets format cp sp partition keys value",
    "CaseFile": "attributes arrays group inputs outputs expected limits",
    "Layout": "ranks is_padded cu_seqlens cu_seqlens_padded rows sequences positions is_real "
    "shard gather",
    "Result": "text exit_code report ok summary verdicts failures",
    "Verdict": "name status reason details failed",
    "reference": "Results partition roll attention qsa_compress qsa_select qsa_attention qsa gdn "
    "conv1d",
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters(name: str) -> None:
    positional, named = (words.split() for words in PARAMETERS[name])
    parameters = inspect.signature(operator.attrgetter(name)(seamcheck)).parameters
    by_position = [key for key, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert by_position[: len(positional)] == positional
    assert parameters.keys() >= set(named)


@pytest.mark.parametrize("name", MEMBERS)
def test_members(name: str) -> None:
    owner = getattr(seamcheck, name)
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else []
    assert {*dir(owner), *(field.name for field in fields)} >= set(MEMBERS[name].split())


def test_exports() -> None:
    names = {name.split(".")[0] for name in [*PARAMETERS, *MEMBERS]}
    assert set(seamcheck.__all__) >= {*names, "Implementation", "InvalidInput", "Unsupported"}
    assert issubclass(seamcheck.InvalidInput, ValueError)
    assert seamcheck.__version__[0].isdigit()
