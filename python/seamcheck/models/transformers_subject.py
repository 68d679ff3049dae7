"""Calls a transformers causal language model as its collators, its Trainer and `generate` do."""

import inspect
import re
import traceback
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from ..core.arrays import Array
from ..core.errors import InvalidInput, Unsupported
from .arrangements import CACHED_WAYS, PADDING, Call
from .subject import Step, Subject, draw_tokens

_SEAM = re.compile(
    r"(sliding_|attention_|local_)?window(_size)?|(attention_|mamba_)?chunk_size|index_topk"
    r"|(linear_|short_)?conv_kernel(_dim|_size)?|(mamba_)?d_conv|conv_L_cache|conv1d_width"
)
_IGNORED_LABEL = -100


class TransformersSubject(Subject):
    has_loss = True

    def __init__(self, model: Any, device: str | None) -> None:
        super().__init__(model, device)
        if model.config.is_encoder_decoder or not model.can_generate():
            raise InvalidInput(
                f"{type(model).__name__} is no causal language model, so it needs a forward"
            )
        config = model.config.get_text_config(decoder=True).to_dict()
        # An adapter's wrapper passes everything on, and the Trainer looks inside it too.
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._named = inspect.signature(inner.forward).parameters
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in self._named.values())
        self._takes_count = getattr(inner, "accepts_loss_kwargs", self._takes_any)
        self.takes_positions = "position_ids" in self._named or self._takes_any
        sizes = {key: value for key, value in config.items() if type(value) is int}
        self.seams = {key: n for key, n in sizes.items() if _SEAM.fullmatch(key) and n > 0}
        limits = [sizes.get(key, 0) for key in ("max_position_embeddings", "n_positions")]
        self.longest = max(limits) if max(limits) > 0 else self.longest
        special = [
            number
            for key, value in {**model.config.to_dict(), **config}.items()
            if re.search(r"token_id|_index$", key)
            for number in (value if isinstance(value, list) else [value])
            if isinstance(number, int)
        ]
        self._ids = np.setdiff1d(np.arange(model.config.get_text_config().vocab_size), special)

    def objection(self, way: str) -> str | None:
        if way == "packed" and not self.takes_positions:
            return "it takes no position_ids, nor any other sign of where sequences start"
        if way.endswith("padded") and "attention_mask" not in self._named:
            return "it takes no attention_mask"
        if way == "accumulated" and not self._takes_count:
            return "its loss takes no num_items_in_batch, so the Trainer averages micro-batches"
        implementation = str(self.model.config._attn_implementation)
        if way == "sharded" and not implementation.startswith("seamcheck"):
            return "transformers leaves context parallelism to the trainer; give a forward"
        return None

    def is_refusal(self, error: Exception) -> bool:
        """An exception that the library raises on purpose is one."""
        line = traceback.extract_tb(error.__traceback__)[-1]
        is_in_torch = Path(line.filename).is_relative_to(Path(torch.__file__).parent)
        is_meant = (line.line or "").startswith("raise") and not is_in_torch
        is_of_kind = isinstance(error, ValueError | ImportError)
        is_asserted = isinstance(error, AssertionError) and "supported" in str(error)
        return super().is_refusal(error) or (is_meant and is_of_kind) or is_asserted

    def draw(self, random: np.random.Generator, length: int) -> tuple[Array, Array]:
        return draw_tokens(random, length, self._ids)

    def run(self, call: Call, inputs: torch.Tensor, step: Step) -> torch.Tensor:
        if step.way in CACHED_WAYS:
            return self._continue(inputs, step.cache, max(step.lens))
        is_real = self.tensor(call.tokens != PADDING)
        arguments = {"position_ids": self.tensor(call.positions), "use_cache": False}
        if step.way == "sharded":
            arguments |= self._shard_arguments(call, step)
        elif call.kind == "pack":
            arguments |= self._pack_arguments(call)
        elif call.kind == "batch":
            arguments["attention_mask"] = is_real.long()
        arguments = {k: v for k, v in arguments.items() if k in self._named or self._takes_any}
        if not step.wants_loss:
            return self.model(input_ids=inputs, **arguments, return_dict=True).logits
        # With no label on a first token, the count is the same whether or not the model shifts.
        has_label = is_real & self.tensor(call.positions > 0)
        count = sum(step.lens) - len(step.lens)
        if step.way == "accumulated":
            arguments["num_items_in_batch"] = self.tensor(count)
        labels = inputs.masked_fill(~has_label, _IGNORED_LABEL)
        loss = self.model(input_ids=inputs, labels=labels, **arguments, return_dict=True).loss
        if loss is None:
            raise Unsupported("it returns no loss")
        return loss if step.way == "accumulated" else loss * (has_label.sum() / count)

    def _pack_arguments(self, call: Call) -> dict[str, Any]:
        collate = transformers.DataCollatorWithFlattening(
            return_flash_attn_kwargs=True, return_seq_idx=True
        )
        batch = collate([{"input_ids": [0] * length} for length in call.lengths])
        return {
            name: value.to(self.device) if torch.is_tensor(value) else value
            for name, value in batch.items()
            if name not in ("input_ids", "labels")
        }

    def _shard_arguments(self, call: Call, step: Step) -> dict[str, Any]:
        """For a model that seamcheck.kernels has patched."""
        return {
            "cu_seq_lens_q": self.tensor(np.cumsum([0, *call.lengths]), torch.int32),
            "cu_seq_lens_q_padded": self.tensor(np.cumsum([0, *call.padded]), torch.int32),
            "group": step.group,
            "partition": step.partition,
        }

    def _continue(self, new: torch.Tensor, cache: dict[str, Any], longest: int) -> torch.Tensor:
        """One step of `generate`'s own loop, on tokens of our choice."""
        model, count, is_first = self.model, new.shape[1], not cache
        if is_first:
            cache.update(tokens=new, arguments=self._generation_arguments(new, longest))
        else:
            cache["tokens"] = torch.cat([cache["tokens"], new], dim=1)
            cache["arguments"] = model._update_model_kwargs_for_generation(
                cache["outputs"], cache["arguments"], num_new_tokens=count
            )
        inputs = model.prepare_inputs_for_generation(
            cache["tokens"],
            next_sequence_length=None if is_first else count,
            is_first_iteration=is_first,
            **cache["arguments"],
        )
        if (taken := inputs["input_ids"].shape[1]) != count:
            raise Unsupported(
                "it keeps no cache" if taken > count else "its cache takes one token at a time"
            )
        inputs.pop("logits_to_keep", None)  # Some models ask for the last token's alone.
        cache["outputs"] = model(**{**inputs, "return_dict": True})
        return cache["outputs"].logits

    def _generation_arguments(self, prompt: torch.Tensor, longest: int) -> dict[str, Any]:
        """The cache, the mask and the positions with which `generate` would start."""

        def keep(
            model: Any,
            input_ids: Any,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **model_kwargs: Any,
        ) -> None:
            raise _Prepared(model_kwargs)

        try:
            self.model.generate(
                input_ids=prompt,
                attention_mask=torch.ones_like(prompt),
                # A static cache is sized by this.
                max_new_tokens=min(self.longest, max(longest, 4096)) - prompt.shape[1] or 1,
                use_cache=True,
                num_beams=1,
                custom_generate=keep,
            )
        except _Prepared as prepared:
            return prepared.args[0]
        raise Unsupported("its generate takes no other decoding loop")


class _Prepared(Exception):
    """Leaves `generate` before it decodes."""
