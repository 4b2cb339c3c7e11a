"""The one intervention: chosen heads read the context of a counterfactual, and all others the real one.

Two transcripts end alike, in a *tail* that holds the last listing and the start of the reply. The fact in
which they differ lies before that, so it reaches the decision only through heads that look back. If every
head reads the counterfactual, the model decides exactly as it does there.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.models.llama.modeling_llama import rotate_half

from agents.circuits import engine
from agents.circuits.anatomy import Anatomy
from agents.decoding.decoder import common_length, context_length, quickest_attention, trunk_of
from agents.rendering.base import Tokens
from tree_tasks.errors import InputError

ROTARY = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
"""Their attention knows only distances, so a context of another length can take the real one's place."""
TOKENS_A_PASS = 400

Heads = Float[Tensor, "head token size"]
Entries = Float[Tensor, "2 key_head token size"]
"""Keys, then values."""
Attend = Callable[[nn.Module, Heads, Entries], Heads]
LogChances = Float[Tensor, "contrast option"]


class Contrast(NamedTuple):
    context: Tokens
    counterfactual: Tokens
    tail: Tokens
    options: Tokens
    """Tokens that may follow the tail. The first is right in the real context."""


def _attention(
    module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, mask: None, **given: object
) -> tuple[Tensor, None]:
    attend = cast(Attend, given["attend"])
    mixed = attend(module, queries[0] * cast(float, given["scaling"]), torch.cat([keys, values]))
    return mixed.transpose(0, 1)[None], None


AttentionInterface.register("reading", _attention)


def _weights(queries: Heads, turned: Heads, before: Entries, own: Entries) -> Float[Tensor, "head token key"]:
    """`turned` are the queries as the earlier tokens see them."""
    heads, length, size = queries.shape
    scores = [
        (each.reshape(own.shape[1], -1, size) @ entries[0].mT).view(heads, length, entries.shape[2])
        for each, entries in ((turned, before), (queries, own))
    ]
    later = queries.new_full((length, length), -torch.inf).triu(1)
    return torch.cat([scores[0], scores[1] + later], -1).softmax(-1)


def _mixed(queries: Heads, turned: Heads, before: Entries, own: Entries) -> Heads:
    weights = _weights(queries, turned, before, own)
    stacked = weights.view(own.shape[1], -1, weights.shape[-1])
    return (stacked @ torch.cat([before[1], own[1]], 1)).view_as(queries)


class Reader:
    """It keeps the keys and values of the contexts that it has read, until `forget`."""

    def __init__(self, model: PreTrainedModel) -> None:
        if model.config.model_type not in ROTARY:
            raise InputError(
                f"the analysis takes queries and drawn interfaces only in {', '.join(ROTARY)} models, "
                f"not in {model.config.model_type}."
            )
        self.model = model.requires_grad_(False)
        self.anatomy = Anatomy(model)
        windows = filter(None, map(self.anatomy.window, range(self.anatomy.layers)))
        self._longest = min([context_length(model), *windows])
        self._contexts: dict[Tokens, list[Entries]] = {}

    def forget(self) -> None:
        self._contexts.clear()

    def log_chances(self, contrasts: Sequence[Contrast], gates: engine.Gates) -> LogChances:
        """Of each option among all tokens. A head with a gate of 1 reads the counterfactual."""
        return torch.cat([self._decide(part, gates) for part in _in_passes(contrasts)])

    def attributions(
        self, contrasts: Sequence[Contrast], metric: Callable[[LogChances], Tensor]
    ) -> Float[Tensor, "layer head"]:
        """Each head's part in how far the metric falls when all heads read the counterfactual."""
        everyone = self.anatomy.mask(self.anatomy.heads)

        def of(part: Sequence[Contrast]) -> Tensor:
            kept = dict(self._contexts)
            found = engine.attributions(lambda gates: -metric(self._decide(part, gates)), everyone)
            self._contexts = kept  # These contrasts are read only here.
            return len(part) * found

        return torch.stack(list(map(of, _in_passes(contrasts)))).sum(0) / len(contrasts)

    def attention(self, context: Tokens, tail: Tokens) -> Float[Tensor, "layer head key"]:
        """The most that any token of the tail gives to each token."""
        before = self._context(context)
        found = list[Tensor]()

        def attend(module: nn.Module, queries: Heads, own: Entries) -> Heads:
            found.append(_weights(queries, queries, before[len(found)], own).amax(1))
            return _mixed(queries, queries, before[len(found) - 1], own)

        self._run([(len(context), tail)], attend)
        return torch.stack(found).float().cpu()

    def _decide(self, contrasts: Sequence[Contrast], gates: engine.Gates) -> LogChances:
        real = [self._context(each.context) for each in contrasts]
        other = [self._context(each.counterfactual) for each in contrasts]
        turns = [self._turn(len(each.counterfactual) - len(each.context)) for each in contrasts]
        lengths = [len(each.tail) for each in contrasts]

        def attend(module: nn.Module, all_queries: Heads, entries: Entries) -> Heads:
            layer = cast(int, module.layer_idx)
            parts = []
            rows = zip(all_queries.split(lengths, 1), entries.split(lengths, 2), strict=True)
            for row, (queries, own) in enumerate(rows):
                mixed = _mixed(queries, queries, real[row][layer], own)
                if gates[layer].any():
                    cos, sin = turns[row]
                    turned = queries * cos + rotate_half(queries) * sin
                    turned = turned if getattr(module, "use_rope", True) else queries
                    misread = _mixed(queries, turned, other[row][layer], own)
                    mixed = torch.lerp(mixed, misread, gates[layer, :, None, None].to(mixed))
                parts.append(mixed)
            return torch.cat(parts, 1)

        states = self._run([(len(each.context), each.tail) for each in contrasts], attend)
        logits = self.model.get_output_embeddings()(states[torch.tensor(lengths).cumsum(0) - 1])
        options = torch.tensor([each.options for each in contrasts])
        return cast(Tensor, logits.cpu().double().log_softmax(-1).gather(1, options))

    def _turn(self, distance: int) -> tuple[Tensor, Tensor]:
        """The cosines and sines that move a query so many places on."""
        places = torch.tensor([[0, distance]], device=self.model.device)
        cos, sin = trunk_of(self.model).rotary_emb(places.to(self.model.dtype), places)
        return cos[0, 1] / cos[0, 0], sin[0, 1] / cos[0, 0]

    @torch.no_grad()
    def _context(self, ids: Tokens) -> list[Entries]:
        """For each layer. What it shares with a context that was read before is not read again."""
        if ids not in self._contexts:
            nearest = max(self._contexts, key=lambda other: common_length(other, ids), default=())
            shared = min(common_length(nearest, ids), len(ids) - 1)
            kept: list[Entries] = []

            seen = torch.ones(len(ids), len(ids), dtype=torch.bool, device=self.model.device).tril()[shared:]

            def attend(module: nn.Module, queries: Heads, own: Entries) -> Heads:
                before = (self._contexts[nearest][len(kept)] if shared else own)[:, :, :shared]
                kept.append(torch.cat([before, own], 2))
                keys, values = kept[-1].split(1)
                return F.scaled_dot_product_attention(
                    queries[None], keys, values, seen, scale=1.0, enable_gqa=True
                )[0]

            self._run([(shared, ids[shared:])], attend)
            self._contexts[ids] = kept
        return self._contexts[ids]

    def _run(self, rows: Sequence[tuple[int, Tokens]], attend: Attend) -> Float[Tensor, "token width"]:
        """Each row is a first position and the tokens from there. They pass as one, with no padding."""
        model = self.model
        places = [place for start, ids in rows for place in range(start, start + len(ids))]
        if max(places) >= self._longest:
            raise InputError(f"a transcript has more than the {self._longest} tokens that the model sees.")
        tokens = list(chain.from_iterable(ids for _, ids in rows))
        ids, positions = (torch.tensor([each], device=model.device) for each in (tokens, places))
        usual = model.config._attn_implementation
        model.set_attn_implementation("reading")
        try:
            with quickest_attention(model.device):
                output = trunk_of(model)(ids, position_ids=positions, use_cache=False, attend=attend)
        finally:
            model.set_attn_implementation(usual)
        return cast(Tensor, output[0][0])


def _in_passes(contrasts: Sequence[Contrast]) -> list[Sequence[Contrast]]:
    size = max(TOKENS_A_PASS // max(len(each.tail) for each in contrasts), 1)
    return [contrasts[start : start + size] for start in range(0, len(contrasts), size)]
