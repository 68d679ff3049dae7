"""From the name on the command line to a function that builds the model."""

import functools
import os
import warnings
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..core.errors import InvalidInput
from ..core.library import call, dtype_named, require_known
from .check import Named
from .tiny import default_config, tiny_model

MODEL_TYPES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _is_type(name: str) -> bool:
    return name in MODEL_TYPES and not os.path.isdir(name)


def _config(name: str) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        hint = call("suggest", word=name, known=MODEL_TYPES)
        raise InvalidInput(
            f"{name!r} is no model type, folder or model on the hub that can be read here. "
            + (f"{hint} " if hint.startswith("Did") else "")
            + f"transformers says: {' '.join(str(error).split())[:300]}"
        ) from error


def build(name: str, tiny: bool, dtype: str | None, attention: str | None, device: str) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    is_type = _is_type(name)
    config = default_config(name) if is_type else _config(name)
    if tiny or is_type:
        model = tiny_model(
            config, _DTYPES[dtype or ("fp32" if device == "cpu" else "bf16")], attention
        )
    else:
        # Most processors compute in 16 bits many times more slowly than in fp32.
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            dtype=_DTYPES[dtype or "fp32"] if dtype or device == "cpu" else "auto",
            attn_implementation=attention,
            trust_remote_code=False,
        )
    return model.to(device).eval()


def named_model(
    name: str,
    tiny: bool = False,
    dtype: str | None = None,
    attention: str | None = None,
    device: str | None = None,
    seed: int = 0,
) -> Named:
    dtype = dtype and require_known("dtype", dtype_named(dtype), _DTYPES)
    flags = {"--dtype": dtype, "--attention": attention, "--device": device, "--seed": seed}
    command = ["seamcheck", "model", name, *(["--tiny"] if tiny else [])]
    command += [str(word) for flag in flags.items() if flag[1] for word in flag]
    device = device or ("cuda" if torch.cuda.device_count() else "cpu")
    builder = functools.partial(build, name, tiny, dtype, attention, device)
    return Named(builder, name, command, tiny or _is_type(name))
