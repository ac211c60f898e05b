"""Packs a transformers model's inputs, and pads its outputs again."""

import copy
import functools
import inspect
from typing import Any

import torch
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from accl.train import _models, _stages
from accl.train._kv_cache import CACHE_ARGUMENTS
from accl.train.compiler import tuner
from accl.train.padding import attention, packing
from accl.train.padding.packing import NO_LABEL, Packing

BY_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids", "labels")
HARMLESS = ("attention_mask", "num_items_in_batch", "output_hidden_states", "return_dict")
BY_TOKEN_OUTPUTS = ("logits", "last_hidden_state", "hidden_states")


class _StaysPadded(Exception):
    """Why a batch cannot be packed exactly."""


class Unpad(_stages.Stage):
    order = _stages.Order.UNPAD

    def __init__(self, model: Any, causal: bool, has_head: bool, only_with_labels: bool):
        self._names = list(inspect.signature(type(model).forward).parameters)[1:]
        self._causal, self._has_head, self._only_with_labels = causal, has_head, only_with_labels
        # Whether the label at one place is for the output at the place before.
        self._predicts_next = causal and has_head and model.get_output_embeddings() is not None
        self._implementation = model.config._attn_implementation
        self._has_packed = self._job_reads_padding = self._has_seen_loss = False
        # The size of each gradient at the padding. Looking makes the CPU wait for the
        # GPU, so that is left to the next call, which waits for its mask anyway.
        self._at_padding: list[torch.Tensor] = []
        self._said: set[str] = set()

    def __call__(self, module: Any, forward: _stages.Forward, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # Shapes that depend on values end a graph.
            prepare = torch.compiler.disable(self._prepare)  # type: ignore[no-untyped-call]
        else:
            prepare = self._prepare
        given = dict(zip(self._names, args, strict=False)) | kwargs
        if not (prepared := prepare(module, given)):
            return forward(*args, **kwargs)
        layout, packed = prepared
        watches = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if watches and not self._has_seen_loss:
            # Until a backward pass has shown what the job's loss reads, the padding must be real.
            with tuner.held():
                outputs = forward(**given | {"return_dict": True})
            self._has_seen_loss = not any(t.requires_grad for t in _models.tensors_in(outputs))
        else:
            outputs = forward(**packed)
            for name in BY_TOKEN_OUTPUTS:
                if name in outputs:
                    outputs[name] = tree_map_only(torch.Tensor, layout.unpack, outputs[name])
            if "pooler_output" in outputs:
                outputs["pooler_output"] = module.pooler(outputs["last_hidden_state"])
        if watches:
            for output in _models.tensors_in([outputs.get(name) for name in BY_TOKEN_OUTPUTS]):
                if output.requires_grad:
                    output.register_hook(functools.partial(self._watch, layout))  # type: ignore[no-untyped-call]
        wants_dict = given.get("return_dict")
        wants_dict = module.config.return_dict if wants_dict is None else wants_dict
        return outputs if wants_dict else outputs.to_tuple()

    def for_copy(self) -> "Unpad":
        return copy.deepcopy(self)

    def _watch(self, layout: Packing, gradient: torch.Tensor | None) -> None:
        """Notices if the job's loss depends on the outputs that packing leaves as zeros."""
        if gradient is None:
            return
        sizes = torch.linalg.vector_norm(gradient.detach(), torch.inf, dim=-1).flatten()
        at_padding = sizes.index_fill(0, layout.places.to(sizes.device), 0)
        # Afterwards, since a checkpoint may yet have to repeat the forward pass as it was.
        keep = functools.partial(self._at_padding.append, at_padding)
        torch.autograd.Variable._execution_engine.queue_callback(keep)

    def _look_at_gradients(self) -> None:
        while self._at_padding:
            sizes = self._at_padding.pop().cpu()
            # A gradient that has overflowed shows nothing.
            self._job_reads_padding |= bool(sizes.nan_to_num(0, 0).any())
            self._has_seen_loss |= bool(sizes.isfinite().all())

    def _prepare(self, module: Any, given: dict[str, Any]) -> tuple[Packing, dict[str, Any]] | None:
        self._look_at_gradients()
        given = {name: value for name, value in given.items() if value is not None}
        mask, has_labels = given.get("attention_mask"), "labels" in given
        generates = bool(given.get("use_cache")) or any(name in given for name in CACHE_ARGUMENTS)
        if self._causal and given.get("return_dict") is False:  # A cache has its place in a tuple.
            generates |= given.get("use_cache", module.config.use_cache)
        if generates or (self._causal and not (module.training or has_labels)):
            return None
        if not isinstance(mask, torch.Tensor) or mask.dim() != 2:
            return None
        real = mask.cpu().bool()
        # Once some batch was packed, all are, so that a compiler meets one form of input.
        if not real.any() or (real.all() and not self._has_packed):
            return None
        try:
            self._check_call(module, given, real)
            labels = given["labels"].cpu() if has_labels else None
            blind, labels = self._needed_pads(module, real, labels)
        except _StaysPadded as reason:
            if str(reason) not in self._said:
                self._said.add(str(reason))
                _models.say(f"unpad: a batch keeps its padding: {reason}", "warning")
            return None
        self._has_packed = True
        layout = packing.plan(real, blind, mask.device)
        if labels is not None:
            given["labels"] = labels.to(given["labels"].device)
        if "position_ids" not in given:
            given["position_ids"] = _positions(module, given, mask)
        packed: dict[str, Any] = {
            name: layout.pack(given[name]) for name in BY_TOKEN if name in given
        }
        packed |= {name: given[name] for name in HARMLESS if name in given}
        # Transformers passes a mask of four axes on as it is, where it would build a square one.
        packed["attention_mask"] = mask.new_ones(1, 1, 1, 1, dtype=torch.bool)
        packed |= {attention.KEYWORD: layout.sequences, "return_dict": True}
        return layout, packed | ({"use_cache": False} if self._causal else {})

    def _check_call(self, module: Any, given: dict[str, Any], real: torch.Tensor) -> None:
        for name, value in given.items():
            if name in BY_TOKEN:
                if value.shape[:2] not in (real.shape, (1, real.shape[1])):
                    raise _StaysPadded(f"{name} and attention_mask differ in shape")
            elif name not in HARMLESS and not (isinstance(value, int) and not value):
                raise _StaysPadded(f"it is given {name}")
        # NEFTune sizes its noise by the padded length.
        hooks = list(_models.inner_hooks(module))
        if hooks and (
            any("neftune" in name for name in hooks) or _models.has_hooks_of_the_job(module)
        ):
            raise _StaysPadded("the job has hooks on the model's layers, which expect padded rows")
        if module.config._attn_implementation != self._implementation:
            raise _StaysPadded("the model's attention was replaced after unpad")
        if not self._has_head and not real.any(dim=1).all():
            raise _StaysPadded("a row is all padding, and may be pooled")
        if self._job_reads_padding:
            raise _StaysPadded("the job's loss reads the outputs at the padding")
        if self._only_with_labels and "labels" not in given:
            raise _StaysPadded("it has no labels, and the job's own loss may count the padding")
        if module.config.output_attentions:
            raise _StaysPadded("it returns its attention weights")
        if real.shape[1] > (getattr(module.config, "sliding_window", None) or real.shape[1]):
            raise _StaysPadded("it is longer than the model's sliding window")

    def _needed_pads(
        self, module: Any, real: torch.Tensor, labels: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The pads that the loss depends on, and the labels to pack."""
        blind = torch.zeros_like(real)
        if not self._causal and not self._has_head and not real[:, 0].all():
            raise _StaysPadded("an encoder is pooled at its first token, which is padding")
        counted = torch.zeros_like(real) if labels is None else labels != NO_LABEL
        if self._predicts_next:
            counted[:, 0] = False  # Nothing predicts it, but after packing a token comes before it.
            sources = pad(counted[:, 1:], (0, 1))
            blind = packing.leading_pads(real) & (True if labels is None else sources)
            if blind.any() and module.config._attn_implementation != "sdpa":
                raise _StaysPadded('only with "sdpa" is the output at the left padding defined')
            if (sources & ~(real | blind)).any():
                raise _StaysPadded("its padding has labels other than -100")
        if (counted & ~real).any():
            raise _StaysPadded("its padding has labels other than -100")
        return blind, None if labels is None else labels.where(counted, NO_LABEL)


def _positions(module: Any, given: dict[str, Any], mask: torch.Tensor) -> torch.Tensor:
    """As the model would have numbered the padded batch."""
    columns = torch.arange(mask.shape[1], device=mask.device)[None]
    if module.config.model_type != "roberta":
        return columns
    offset: int = module.config.pad_token_id
    if "input_ids" not in given:
        return columns + offset + 1
    words: torch.Tensor = given["input_ids"] != offset
    return words.cumsum(dim=1) * words + offset
