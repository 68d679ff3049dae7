"""Case files: writing tensors in hand, reading any, and converting other kinds of dump."""

import filecmp
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..core.arrays import Array, is_torch, widen_bf16
from ..core.errors import InvalidInput
from ..core.library import call, prefix, require_known
from ..core.signature import signature_of, vocabulary
from ..declaring.conventions import Conventions
from .contents import Contents, contents_of, require_name, value_names
from .writing import drafted

PathLike = str | os.PathLike[str]


def save(
    path: PathLike,
    op: str,
    *,
    conventions: Conventions | None = None,
    force: bool = False,
    **values: Any,
) -> None:
    """Writes one call: `save("a.h5", "attention", q=q, k=k, v=v, o=o, causal=True)`.

    `values` are the op's tensors and options, offsets, and the file's attributes. `dtype` defaults
    to that of the first tensor, and `format` to thd if there is a `cu_seqlens`, else bshd. With
    `rank`, the tensors are that rank's, and the files of one call need the same `dump_id`.
    Only with `force` does it replace a file that holds something else.
    """
    _store(path, contents_of(op, values, conventions or Conventions()), force)


def _store(path: PathLike, contents: Contents, force: bool) -> None:
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise InvalidInput(f"cannot write {path}: it is not a regular file")
    with drafted(target, contents) as draft:
        has_content = target.exists() and target.stat().st_size > 0
        if has_content and not force and not filecmp.cmp(draft, target, shallow=False):
            raise InvalidInput(f"{path} exists; force=True, or --force in a command, replaces it")
        draft.replace(target)


@dataclass(frozen=True)
class CaseFile:
    """A case file as it is stored, with bf16 as float32."""

    attributes: dict[str, Any]
    arrays: dict[str, Array]
    """By path, as in "cu_seqlens" or "rank0/inputs/q"."""

    def group(self, path: str) -> dict[str, Array]:
        start = f"{path}/"
        return {key[len(start) :]: a for key, a in self.arrays.items() if key.startswith(start)}

    @property
    def inputs(self) -> dict[str, Array]:
        return self.group("inputs")

    @property
    def outputs(self) -> dict[str, Array]:
        return self.group("outputs")

    @property
    def expected(self) -> dict[str, Array]:
        return self.group("expected")

    @property
    def limits(self) -> dict[str, Array]:
        return self.group("limits")


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.ndarray) and value.ndim == 0 else value


def load(path: PathLike) -> CaseFile:
    """Reads a golden, an exported case or a dump, without judging it."""
    try:
        contents = call("read", path=os.fspath(path))
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None
    attributes = {name: _plain(value) for name, value in contents["attributes"].items()}
    return CaseFile(attributes, contents["arrays"])


def golden_files() -> list[Path]:
    folders = [
        os.environ.get("SEAMCHECK_GOLDEN_DIR"),
        prefix() / "share/seamcheck/golden",
        Path(__file__).parents[3] / "golden/data",  # In a checkout.
    ]
    for folder in filter(None, folders):
        if Path(folder).is_dir():
            return sorted(Path(folder).glob("*.h5"))
    raise InvalidInput("the goldens were not found; SEAMCHECK_GOLDEN_DIR can name their folder")


@dataclass(frozen=True)
class _Dump:
    values: Any
    bf16: Collection[str] = ()
    """The names of those that were widened from bf16."""
    metadata: Mapping[str, str] = field(default_factory=dict)


def _read_pt(path: Path) -> _Dump:
    import torch

    # Before that, a crafted file could run code although it was read as weights only.
    if torch.torch_version.TorchVersion(torch.__version__.partition("+")[0]) < "2.10.0a0":
        raise InvalidInput(
            f"reading it safely needs PyTorch 2.10 or later, and this is {torch.__version__}; "
            "upgrade, or save the tensors as .safetensors or .npz"
        )
    return _Dump(torch.load(path, map_location="cpu", weights_only=True))


def _read_npz(path: Path) -> _Dump:
    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    # NumPy saves the bf16 of ml_dtypes and JAX as two raw bytes.
    bf16 = {name for name, array in arrays.items() if array.dtype.str == "|V2"}
    return _Dump({**arrays, **{name: widen_bf16(arrays[name].view("<u2")) for name in bf16}}, bf16)


def _read_safetensors(path: Path) -> _Dump:
    import safetensors

    arrays, bf16 = {}, set()
    for name, tensor in safetensors.deserialize(path.read_bytes()):
        code = {"BF16": "U16", "BOOL": "B8"}.get(tensor["dtype"], tensor["dtype"])
        if not code[1:].isdigit():
            raise InvalidInput(f"{name} is in {code}, which is not modelled")
        stored = np.frombuffer(tensor["data"], f"<{code[0].lower()}{int(code[1:]) // 8}")
        arrays[name] = stored.reshape(tensor["shape"])
        if tensor["dtype"] == "BF16":
            arrays[name] = widen_bf16(arrays[name])
            bf16.add(name)
    with safetensors.safe_open(path, "np") as file:
        return _Dump(arrays, bf16, file.metadata() or {})


def _read_dump(path: Path) -> _Dump:
    readers = {
        ".pt": _read_pt,
        ".pth": _read_pt,
        ".npz": _read_npz,
        ".safetensors": _read_safetensors,
    }
    reader = readers[require_known("kind of dump", path.suffix.lower(), readers)]
    try:
        dump = reader(path)
    except Exception as error:
        raise InvalidInput(f"cannot read {path}: {error}") from error
    if not isinstance(dump.values, Mapping):
        raise InvalidInput(f"{path} must hold a dict of named tensors")
    return dump


def _renamed(values: Mapping[str, Any], names: Mapping[str, str | None]) -> dict[str, Any]:
    sources: dict[str, str] = {}
    for theirs in values:
        ours = names.get(theirs, theirs)
        if ours is not None and sources.setdefault(ours, theirs) != theirs:
            raise InvalidInput(
                f"'{sources[ours]}' and '{theirs}' would both be {ours}; leave one of them out"
            )
    return {ours: _plain(values[theirs]) for ours, theirs in sources.items()}


def convert(
    source: PathLike,
    target: PathLike,
    op: str | None = None,
    *,
    names: Mapping[str, str | None] | None = None,
    conventions: Conventions | None = None,
    force: bool = False,
    **values: Any,
) -> None:
    """Turns a dict of tensors in a .pt, .safetensors or .npz file into a case file.

    `names` maps the file's names to ours, or to None to leave one out. `values` and `force` are as
    for `save`, and `values` take precedence. A .pt file is read as weights only.
    """
    if Path(source).resolve() == Path(target).resolve():
        raise InvalidInput("the case file would replace its source")
    dump, names = _read_dump(Path(source)), names or {}
    found, metadata = _renamed(dump.values, names), _renamed(dump.metadata, names)
    if metadata.get("format") not in vocabulary().formats:
        metadata.pop("format", None)  # In safetensors it commonly names the framework.
    found = {key: metadata[key] for key in ("op", "format", "dtype") if key in metadata} | found
    stated_op = found.pop("op", None)
    if not isinstance(op := op or stated_op, str):
        raise InvalidInput(f"{source} does not name its op; give one")
    signature = signature_of(op)
    for name, value in found.items():
        require_name(
            f"name in {source} (rename it, or leave it out):", name, value_names(signature)
        )
        if name not in signature.tensors and is_torch(value) and value.ndim == 0:
            found[name] = value.item()
    first = next((name for name in signature.tensors if name in found), None)
    if first in {names.get(theirs, theirs) for theirs in dump.bf16}:
        found.setdefault("dtype", "bf16")
    contents = contents_of(op, found | values, conventions or Conventions())
    _store(target, Contents(metadata | contents.attributes, contents.arrays), force)
