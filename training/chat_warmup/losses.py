"""The warm-up's losses, and the auxiliary heads that teach recall.

A linear probe must find facts in the model's state, such as whether an entry was called before. Gates must
fire throughout a reply where such a fact holds. Steering vectors, which are added to the state, ask for a
kind of call; without them, the model writes uniformly random calls. A few attention heads also get a loss
on where they attend, since a head is slow to find its place from the output alone.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import torch
import torch.nn.functional as F
from accelerate.utils import send_to_device
from jaxtyping import Float
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from agents.decoding.decoder import context_length, quickest_attention, trunk_of
from agents.decoding.passes import blocks_of
from training.chat_warmup.examples import (
    PROBED_CHILDREN,
    AttentionPattern,
    Gates,
    ProbedFact,
    Steering,
    WarmUpExample,
)
from training.chat_warmup.sampler import AttentionTargets, WarmUpBatch, collate

ATTENTION_WEIGHT, EVENNESS_WEIGHT, COPY_WEIGHT = 0.5, 0.15, 0.5
GATE_WEIGHT, DECISION_WEIGHT = 0.1, 20.0
FIRING, SILENT = 4.0, -2.0
"""What a gate should read where its fact holds, and at most elsewhere."""
GATE_SCALE = 5.0
"""An MLP's input is small, so the gates would learn slowly without this factor."""
SUPERVISED_HEADS = {
    AttentionPattern.VISIT: (2, range(-7, -3)),
    AttentionPattern.CALLS_HERE: (2, range(-4, 0)),
    AttentionPattern.CALLED_ENTRIES: (1, range(-3, 0)),
    AttentionPattern.OTHER_ENTRIES: (1, range(-3, 0)),
    AttentionPattern.SOURCE: (5, range(1, 6)),
    AttentionPattern.HERE: (2, range(-9, -4)),
}
"""How many heads learn each pattern, and in which layers, counted from the probe's."""
RECORDING = "recording"
"""The name of the attention function that keeps each layer's queries and keys."""

Head = tuple[int, int]
Losses = dict[str, Float[Tensor, " item"]]
QueriesAndKeys = list[tuple[Float[Tensor, "row head token size"], Float[Tensor, "row key_head token size"]]]


class AuxiliaryHeads(nn.Module):
    """The probe on one layer's input, the gates on its MLP's input, and the steering of its output."""

    def __init__(self, width: int, layer: int) -> None:
        """Create the probe, the steering vectors and the gates with random weights."""
        super().__init__()
        self.probe = nn.Linear(width, ProbedFact.NUMBER_WAS_CALLED + PROBED_CHILDREN)
        self.steering = nn.Parameter(0.15 * torch.randn(len(Steering._fields), width))
        self.gates = nn.Linear(width, len(Gates._fields), bias=False)
        self.layer = layer
        self.supervised: dict[AttentionPattern, list[Head]] = {}

    @torch.no_grad()
    def choose_supervised_heads(self, model: PreTrainedModel, examples: Iterable[WarmUpExample]) -> None:
        """Store in `supervised`, for each attention pattern, the heads that come nearest to it already.

        Each pattern has its own number of heads and range of layers. No head gets two patterns.
        """
        totals = {pattern: defaultdict[Head, float](float) for pattern in AttentionPattern}
        for example in examples:
            targets = [(position, kind, places) for position, kind, places in example.attention if places]
            if not targets:
                continue
            batch = send_to_device(collate([replace(example, attention=targets)]), model.device)
            _, recorded = _forward(model, batch)
            for pattern, (_, offsets) in SUPERVISED_HEADS.items():
                for layer, (queries, _) in enumerate(recorded):
                    if layer - self.layer in offsets:
                        heads = [(layer, number) for number in range(queries.shape[1])]
                        losses = _attention_losses(recorded, batch.attention[pattern], heads).sum(1)
                        for head, loss in zip(heads, losses.tolist(), strict=True):
                            totals[pattern][head] += loss
        taken = set[Head]()
        for pattern, (count, _) in SUPERVISED_HEADS.items():
            ranked = sorted(totals[pattern], key=totals[pattern].__getitem__)
            self.supervised[pattern] = [head for head in ranked if head not in taken][:count]
            taken.update(self.supervised[pattern])

    def losses(self, model: PreTrainedModel, batch: WarmUpBatch) -> Losses:
        """Run the model with steering, and return each loss by name, with one value for each label.

        They cover the replies, copied names, the probe's facts, the gates and the supervised heads'
        attention.
        """
        inputs: list[Float[Tensor, "flat width"]] = []

        def keep_input(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            inputs.append(arguments[0].flatten(0, 1))

        def steer(_: nn.Module, __: object, output: Tensor | tuple[Tensor, ...]) -> object:
            """Add the steering vectors at the replies, scaled by the size of the state there."""
            states = output[0] if isinstance(output, tuple) else output
            flat = states.flatten(0, 1)
            size = flat[batch.targets].detach().float().square().mean(-1, keepdim=True).sqrt()
            vectors = (size * (batch.steering.float() @ self.steering)).to(states.dtype)
            steered = flat.index_add(0, batch.targets, vectors).view_as(states)
            return (steered, *output[1:]) if isinstance(output, tuple) else steered

        block = blocks_of(model)[self.layer]
        with (
            block.register_forward_pre_hook(keep_input),
            getattr(block, "mlp", block).register_forward_pre_hook(keep_input),
            block.register_forward_hook(steer),
        ):
            states, recorded = _forward(model, batch)
        lm_head = model.get_output_embeddings()
        losses = _reply_losses(lm_head(states[batch.targets]).log_softmax(-1, dtype=torch.float32), batch)
        in_names = lm_head(states[batch.copies]).log_softmax(-1, dtype=torch.float32)
        copied = batch.ids.flatten()[batch.copies + 1]
        losses["copies"] = COPY_WEIGHT * F.nll_loss(in_names, copied, reduction="none")
        for fact, questions in batch.facts.items():
            indices, children, truth = questions.unbind(1)
            outputs = self.probe(F.layer_norm(inputs[0][indices].float(), states.shape[-1:]))
            answers = outputs.gather(1, int(fact) + children[:, None])[:, 0]
            loss = F.binary_cross_entropy_with_logits(answers, truth.float(), reduction="none")
            losses[fact.name.lower()] = loss
        if len(batch.gates):
            losses["gates"] = self._gate_losses(inputs[1], batch)
        for pattern, heads in self.supervised.items():
            if heads:
                loss = _attention_losses(recorded, batch.attention[pattern], heads)
                losses[f"attention to {pattern.name.lower()}"] = ATTENTION_WEIGHT * loss.flatten()
        return losses

    def _gate_losses(self, inputs: Float[Tensor, "flat width"], batch: WarmUpBatch) -> Tensor:
        """Return the gates' squared error at each token. Tokens at which calls diverge count most.

        A gate should read `FIRING` where its fact holds, and at most `SILENT` elsewhere. Padding is left out.
        """
        read = inputs.float() @ (GATE_SCALE * self.gates.weight).T
        holds = torch.zeros_like(read, dtype=torch.bool).index_put((batch.targets,), batch.gates.bool())
        errors = torch.where(holds, read - FIRING, F.relu(read - SILENT)).square().sum(1)
        weights = torch.full_like(errors, GATE_WEIGHT)
        weights[batch.targets[batch.options[batch.shares < 1, 0]]] = GATE_WEIGHT * DECISION_WEIGHT
        is_real = torch.arange(batch.ids.shape[1], device=read.device) < batch.lengths[:, None]
        return (weights * errors)[is_real.flatten()]


def _reply_losses(log_probs: Float[Tensor, "target token"], batch: WarmUpBatch) -> Losses:
    """Return each reply's loss for being no call, for disobeying its steering, and for favouring a call."""
    (rows, tokens, is_asked), shares = batch.options.unbind(1), batch.shares
    taken = log_probs[rows, tokens]
    by_target = log_probs.new_zeros(len(log_probs))
    valid = by_target.index_add(0, rows, taken.exp()).clamp(min=1e-30).log()
    divergences = by_target.index_add(0, rows, shares * (shares.log() - taken)) + valid
    obeyed = by_target.index_add(0, rows, taken.exp() * is_asked).clamp(min=1e-30).log()
    is_free = ~batch.steering.any(1)
    replies = (batch.targets.diff(prepend=batch.targets[:1] - 2) > 1).cumsum(0) - 1
    by_reply = valid.new_zeros(int(replies[-1]) + 1)
    return {
        "syntax": by_reply.index_add(0, replies, -valid),
        "steering": by_reply.index_add(0, replies, valid - obeyed),
        "evenness": by_reply.index_add(0, replies, EVENNESS_WEIGHT * divergences * is_free),
    }


def _attention_losses(
    recorded: QueriesAndKeys, targets: AttentionTargets, heads: list[Head]
) -> Float[Tensor, "head target"]:
    """Return minus the logarithm of the attention that each head puts where it should."""
    group = recorded[0][0].shape[1] // recorded[0][1].shape[1]
    queries = torch.stack([recorded[layer][0][:, number] for layer, number in heads])
    keys = torch.stack([recorded[layer][1][:, number // group] for layer, number in heads])
    scores = queries.take_along_dim(targets.positions[None, :, :, None], 2).float() @ keys.float().mT
    later = torch.arange(keys.shape[2], device=keys.device) > targets.positions[..., None]
    elsewhere = torch.ones_like(later).index_put(targets.wanted.unbind(1), later.new_zeros(()))
    total, there = (scores.masked_fill(hidden, -torch.inf).logsumexp(-1) for hidden in (later, elsewhere))
    return (total - there).flatten(1)[:, targets.real]


def _forward(
    model: PreTrainedModel, batch: WarmUpBatch
) -> tuple[Float[Tensor, "flat width"], QueriesAndKeys]:
    """Run the model, and return its final hidden states and any queries and keys that it records.

    The position ids jump by the batch's gaps, as far as the model's context allows.
    """
    recorded: QueriesAndKeys = []
    length = batch.ids.shape[1]
    skipped = batch.skipped.clamp(max=max(context_length(model) - length, 0))
    with quickest_attention(model.device):
        states = trunk_of(model)(
            input_ids=batch.ids,
            attention_mask=torch.ones_like(batch.ids),
            position_ids=torch.arange(length, device=model.device) + skipped,
            use_cache=False,
            **({"recorded": recorded} if model.config._attn_implementation == RECORDING else {}),
        )[0]
    return states.flatten(0, 1), recorded


def _recording_attention(
    module: nn.Module,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: None,
    *,
    scaling: float,
    recorded: QueriesAndKeys,
    **_: object,
) -> tuple[Tensor, None]:
    """Compute causal attention, and keep its scaled queries and keys. Any padding must be on the right."""
    queries, keys = scaling * queries.to(values.dtype), keys.to(values.dtype)
    recorded.append((queries, keys))
    mixed = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=1.0, enable_gqa=True)
    return mixed.transpose(1, 2), None


AttentionInterface.register(RECORDING, _recording_attention)
