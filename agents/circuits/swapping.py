"""The second intervention: chosen heads read the context of a counterfactual, and all others the real one.

Two transcripts end alike, in a *tail* that holds the last listing and the start of the reply. The fact in
which they differ lies before that, so it reaches the decision only through heads that look back. If every
head reads the counterfactual, the model decides exactly as it does there. This needs a `ROTARY` model, in
which a context of another length can take the real one's place.
"""

import copy
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, DynamicCache, DynamicLayer
from transformers.models.llama.modeling_llama import LlamaAttention, apply_rotary_pos_emb

from agents.circuits.heads import Anatomy, Gates, integrated_gradients
from agents.circuits.roles import Pair, Pairs
from agents.circuits.schema import Head
from agents.decoding.decoder import context_length, quickest_attention, trunk_of
from agents.rendering.base import Tokens, common_length
from tree_tasks import InputError

TOKENS_A_PASS = 400

HeadStates = Float[Tensor, "1 head token size"]
OptionLogProbs = Float[Tensor, "pair option"]


class Contrast(NamedTuple):
    """A pair as tokens: its two contexts, and the tail in which both end."""

    context: Tokens
    counterfactual: Tokens
    tail: Tokens
    options: Tokens
    """Tokens that may follow the tail: that of the right action, and then those of its rivals."""


def contrast_of(pair: Pair) -> Contrast | None:
    """Return a pair as tokens, up to where its actions' calls part. None unless they all part at one token.

    Without rivals, the decision is read where the right call parts from the last call to a child.
    """
    real, changed = pair.probe.rendering, pair.counterfactual.rendering
    calls = [real.calls[action] for action in (pair.right, *pair.rivals)]
    rivals = calls[1:] or real.calls[1:] + changed.calls[1:]
    stem = calls[0][: max(common_length(calls[0], call) for call in rivals)]
    options = tuple(call[len(stem)] for call in calls if call[: len(stem)] == stem)
    if len(set(options)) < len(calls):
        return None
    ids, other_ids = tuple(real.ids), tuple(changed.ids)
    alike = common_length(ids[::-1], other_ids[::-1])
    alike = min(alike, len(real.turns[-1].seen), len(ids) - 1, len(other_ids) - 1)
    cut = len(ids) - alike
    if not (tail := ids[cut:] + stem):
        raise InputError("the transcript has no token between a result and the decision; use a chat agent.")
    return Contrast(ids[:cut], other_ids[: len(other_ids) - alike], tail, options)


class ContextCache:
    """The keys and values of the contexts that a model has read. A shared prefix is run only once."""

    def __init__(self, anatomy: Anatomy) -> None:
        """Start an empty cache, limited in length by the model's context or narrowest attention window."""
        self._anatomy, self._trunk = anatomy, trunk_of(anatomy.model)
        windows = filter(None, map(anatomy.window, range(anatomy.layers)))
        self._longest = min([context_length(anatomy.model), *windows])
        self._read: dict[Tokens, DynamicCache] = {(): DynamicCache()}

    def read(self, context: Tokens, tail: Tokens) -> DynamicCache:
        """Return a context's keys and values, running the model on what is not cached yet, and keep them.

        It refuses a context that leaves no room for the tail.
        """
        if len(context + tail) > self._longest:
            raise InputError(f"a transcript has more than the {self._longest} tokens that the model sees.")
        if context not in self._read:
            nearest = max(self._read, key=lambda other: common_length(other, context))
            shared = min(common_length(nearest, context), len(context) - 1)
            cache = copy.deepcopy(self._read[nearest])
            cache.crop(shared - len(nearest))
            with quickest_attention(self._trunk.device):
                self._trunk(torch.tensor([context[shared:]], device=self._trunk.device), cache=cache)
            self._read[context] = cache
        return self._read[context]

    def peak_attention(self, context: Tokens, tail: Tokens) -> Float[Tensor, "layer head key"]:
        """Return the most attention that any token of the tail gives to each token."""
        cache, ids = copy.deepcopy(self.read(context, tail)), torch.tensor([tail], device=self._trunk.device)
        with self._anatomy.using_attention("eager"):
            weights = self._trunk(ids, cache=cache, output_attentions=True).attentions
        return torch.cat(weights).amax(2).float().cpu()


class _Tail(NamedTuple):
    """One of the tails that go through the model as a single sequence, and what it attends to."""

    tokens: slice
    """Its place in that sequence."""
    context: DynamicCache
    counterfactual: DynamicCache
    rotation: Tensor
    """The cosines and sines that move it to the positions that it would have after the counterfactual."""


def _swapping_attention(
    module: LlamaAttention,
    queries: HeadStates,
    keys: HeadStates,
    values: HeadStates,
    _: None,
    tails: Sequence[_Tail],
    gates: Gates,
    **__: object,
) -> tuple[Tensor, None]:
    """Compute a layer's attention for transformers, with its gated heads reading the counterfactuals."""
    layer, parts = module.layer_idx, []
    for tail in tails:
        query, key, value = (states[:, :, tail.tokens] for states in (queries, keys, values))
        outputs = _attend(query, key, value, tail.context.layers[layer])
        if gates[layer].any():
            if getattr(module, "use_rope", True):
                query, key = apply_rotary_pos_emb(query, key, *tail.rotation)
            swapped = _attend(query, key, value, tail.counterfactual.layers[layer])
            outputs = torch.lerp(outputs, swapped, gates[layer, :, None, None].to(outputs))
        parts.append(outputs)
    return torch.cat(parts, 2).transpose(1, 2), None


AttentionInterface.register("swapping", _swapping_attention)


def _attend(queries: HeadStates, keys: HeadStates, values: HeadStates, context: DynamicLayer) -> HeadStates:
    """Return the outputs of a tail's attention to a context and to itself."""
    keys, values = torch.cat([context.keys, keys], 2), torch.cat([context.values, values], 2)
    visible = keys.new_ones(queries.shape[2], keys.shape[2], dtype=torch.bool).tril(context.keys.shape[2])
    return scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)


class SwappedPairs(Pairs):
    """Pairs in which chosen heads read the counterfactual's context. That is the only direction."""

    def __init__(self, anatomy: Anatomy, contrasts: Sequence[Contrast]) -> None:
        """Split the pairs into batches whose tails have about `TOKENS_A_PASS` tokens. Run nothing yet."""
        self.contrasts, self._anatomy, self._contexts = contrasts, anatomy, ContextCache(anatomy)
        size = max(TOKENS_A_PASS // max(len(contrast.tail) for contrast in contrasts), 1)
        self._batches = [contrasts[start : start + size] for start in range(0, len(contrasts), size)]
        self._known: dict[frozenset[Head], OptionLogProbs] = {}

    def log_probs(self, heads: Iterable[Head]) -> OptionLogProbs:
        """Return each option's log-probability among all tokens, when these heads read the counterfactual."""
        heads = frozenset(heads)
        if heads not in self._known:
            gates = self._anatomy.mask(heads)
            self._known[heads] = torch.cat([self._decide(batch, gates) for batch in self._batches])
        return self._known[heads]

    def mistakes(self, heads: Iterable[Head]) -> Tensor:
        """Return the probability of each right action's rival when these heads read the counterfactual."""
        return _rival(self.log_probs(heads)).exp()

    @cached_property
    def gap(self) -> Tensor:
        """How far the log-odds fall when every head reads the counterfactual."""
        return self.moved(self._anatomy.heads)[0]

    def moved(self, heads: Iterable[Head]) -> Tensor:
        """Return how far the log-odds fall when these heads read the counterfactual, as one direction."""
        return (_log_odds(self.log_probs(())) - _log_odds(self.log_probs(heads)))[None]

    def attributions(self) -> Tensor:
        """Return each head's share of what all heads do to the log-odds, by integrated gradients."""
        total = torch.stack(list(map(self._summed_attributions, self._batches))).sum(0).double()
        return total / total.sum().abs()

    def _summed_attributions(self, batch: Sequence[Contrast]) -> Tensor:
        """Return each head's part in the fall of the log-odds, summed over a batch."""
        self._contexts = ContextCache(self._anatomy)  # This frees those of the batch before.
        every_head = self._anatomy.mask(self._anatomy.heads)
        return -len(batch) * integrated_gradients(
            lambda gates: _log_odds(self._decide(batch, gates)), every_head
        )

    def _decide(self, batch: Sequence[Contrast], gates: Gates) -> OptionLogProbs:
        """Run a batch's tails as one unpadded sequence, and return their options' log-probabilities."""
        model, trunk = self._anatomy.model, trunk_of(self._anatomy.model)
        placed, tails = list[tuple[int, int]](), []
        for context, counterfactual, tail, _ in batch:
            shift = torch.tensor([[0, len(counterfactual) - len(context)]], device=model.device)
            # The cosines at position 0 are a scale that some models put on every rotation.
            unshifted, shifted = torch.stack(trunk.rotary_emb(shift.to(model.dtype), shift)).split(1, 2)
            caches = self._contexts.read(context, tail), self._contexts.read(counterfactual, tail)
            tails.append(_Tail(slice(len(placed), len(placed) + len(tail)), *caches, shifted / unshifted[0]))
            placed += enumerate(tail, len(context))
        positions, ids = torch.tensor(placed, device=model.device).T.split(1)
        with self._anatomy.using_attention("swapping"):
            states = trunk(ids, position_ids=positions, use_cache=False, tails=tails, gates=gates)[0]
        logits: Tensor = model.get_output_embeddings()(states[0, [tail.tokens.stop - 1 for tail in tails]])
        options = torch.tensor([contrast.options for contrast in batch])
        return logits.cpu().double().log_softmax(-1).gather(1, options)


def _rival(log_probs: OptionLogProbs) -> Tensor:
    """Return the log-probability of the second option or, with only one, of all other tokens."""
    if log_probs.shape[1] > 1:
        return log_probs[:, 1]
    return (-log_probs[:, 0].expm1()).clamp(min=1e-15).log()


def _log_odds(log_probs: OptionLogProbs) -> Tensor:
    """Return the log-odds of the right option against its rival."""
    return log_probs[:, 0] - _rival(log_probs)
