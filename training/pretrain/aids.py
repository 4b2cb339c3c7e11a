"""The warm-up's losses, and the aids that teach recall.

A linear reader must find facts in the model's state, such as whether an entry was called before. Gates
must fire throughout a reply where such a fact holds. And cues, which are added to the state, ask for a kind
of call, such as an entry that was called. Without a cue, the model writes uniformly random calls.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
import torch.nn.functional as F
from accelerate.utils import send_to_device
from jaxtyping import Float
from torch import Tensor, nn
from transformers import PreTrainedModel

from agents.decoding.banded import Matched
from agents.decoding.decoder import context_length, quickest_attention, trunk_of
from agents.decoding.layers import blocks_of
from training.pretrain.looking import Head, aptest_heads, look_losses
from training.pretrain.sheets import Sheet, sheet_of
from training.pretrain.walks import MOST_NUMBERS, Cues, Fact, Gates, Lesson, Look

LOOK_WEIGHT, EVENNESS_WEIGHT, COPY_WEIGHT = 0.5, 0.15, 0.5
FIRING, SILENT = 4.0, -2.0
"""What a gate should read where its fact holds, and at most elsewhere."""
GATE_SCALE, GATE_WEIGHT, PARTING_WEIGHT = 5.0, 0.1, 20.0

Losses = dict[str, Float[Tensor, " item"]]


class Aids(nn.Module):
    """In the block `level`, the reader gets the input, the gates the MLP's input, and the cues the output."""

    def __init__(self, width: int, level: int) -> None:
        super().__init__()
        self.reader = nn.Linear(width, Fact.NUMBER_WAS_CALLED + MOST_NUMBERS)
        self.cues = nn.Parameter(0.15 * torch.randn(len(Cues._fields), width))
        self.gates = nn.Linear(width, len(Gates._fields), bias=False)
        self.level = level
        self.heads: dict[Look, list[Head]] = {}

    def gate_weights(self) -> Float[Tensor, "gate width"]:
        """An MLP's input is small, so the gates would learn slowly without the scale."""
        return GATE_SCALE * self.gates.weight

    @torch.no_grad()
    def choose_heads(self, model: PreTrainedModel, samples: Iterable[Lesson]) -> None:
        found = (replace(taught, looks=[each for each in taught.looks if each[2]]) for taught in samples)
        sheets = (send_to_device(sheet_of([taught]), model.device) for taught in found if taught.looks)
        self.heads = aptest_heads(((_passed(model, sheet)[1], sheet) for sheet in sheets), self.level)

    def losses(self, model: PreTrainedModel, sheet: Sheet) -> Losses:
        read: list[Float[Tensor, "cell width"]] = []

        def keep(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            read.append(inputs[0].flatten(0, 1))

        def cue(_: nn.Module, __: object, output: Tensor | tuple[Tensor, ...]) -> Tensor | tuple[Tensor, ...]:
            states = output[0] if isinstance(output, tuple) else output
            cells = states.flatten(0, 1)
            size = cells[sheet.targets].detach().float().square().mean(-1, keepdim=True).sqrt()
            cues = (size * (sheet.cues.float() @ self.cues)).to(states.dtype)
            cued = cells.index_add(0, sheet.targets, cues).view_as(states)
            return (cued, *output[1:]) if isinstance(output, tuple) else cued

        block = blocks_of(model)[self.level]
        with (
            block.register_forward_pre_hook(keep),
            getattr(block, "mlp", block).register_forward_pre_hook(keep),
            block.register_forward_hook(cue),
        ):
            states, matched = _passed(model, sheet)
        head = model.get_output_embeddings()
        losses = _reply_losses(head(states[sheet.targets]).log_softmax(-1, dtype=torch.float32), sheet)
        following = sheet.ids.flatten()[sheet.copies + 1]
        in_names = head(states[sheet.copies]).log_softmax(-1, dtype=torch.float32)
        losses["copies"] = COPY_WEIGHT * F.nll_loss(in_names, following, reduction="none")
        for fact, questions in sheet.facts.items():
            cells, children, truth = questions.unbind(1)
            outputs = self.reader(F.layer_norm(read[0][cells].float(), states.shape[-1:]))
            answers = outputs.gather(1, int(fact) + children[:, None])[:, 0]
            losses[_words(fact)] = F.binary_cross_entropy_with_logits(
                answers, truth.float(), reduction="none"
            )
        if len(sheet.gates):
            losses["gates"] = self._gate_losses(read[1], sheet)
        for look, heads in self.heads.items():
            if heads:
                looked = look_losses(matched, sheet.looks[look], heads)
                losses[f"look at {_words(look)}"] = LOOK_WEIGHT * looked.flatten()
        return losses

    def _gate_losses(self, inputs: Float[Tensor, "cell width"], sheet: Sheet) -> Tensor:
        """For each token. Those at which calls part count most."""
        read = inputs.float() @ self.gate_weights().T
        holds = torch.zeros_like(read, dtype=torch.bool).index_put((sheet.targets,), sheet.gates.bool())
        errors = torch.where(holds, read - FIRING, F.relu(read - SILENT)).square().sum(1)
        weights = torch.full_like(errors, GATE_WEIGHT)
        weights[sheet.targets[sheet.options[sheet.shares < 1, 0]]] = GATE_WEIGHT * PARTING_WEIGHT
        is_real = torch.arange(sheet.ids.shape[1], device=read.device) < sheet.lengths[:, None]
        return (weights * errors)[is_real.flatten()]


def _reply_losses(log_probs: Float[Tensor, "target token"], sheet: Sheet) -> Losses:
    """For each reply: what is outside the valid calls and the asked ones, and how uneven a free one is."""
    (rows, tokens, is_asked), shares = sheet.options.unbind(1), sheet.shares
    taken = log_probs[rows, tokens]
    by_target = log_probs.new_zeros(len(log_probs))
    valid = by_target.index_add(0, rows, taken.exp()).clamp(min=1e-30).log()
    divergences = by_target.index_add(0, rows, shares * (shares.log() - taken)) + valid
    met = by_target.index_add(0, rows, taken.exp() * is_asked).clamp(min=1e-30).log()
    is_free = ~sheet.cues.any(1)
    replies = (sheet.targets.diff(prepend=sheet.targets[:1] - 2) > 1).cumsum(0) - 1
    by_reply = valid.new_zeros(int(replies[-1]) + 1)
    return {
        "syntax": by_reply.index_add(0, replies, -valid),
        "cues": by_reply.index_add(0, replies, valid - met),
        "evenness": by_reply.index_add(0, replies, EVENNESS_WEIGHT * divergences * is_free),
    }


def _passed(model: PreTrainedModel, sheet: Sheet) -> tuple[Float[Tensor, "cell width"], Matched]:
    """Only banded attention gives its queries and keys."""
    matched: Matched = []
    length = sheet.ids.shape[1]
    skipped = sheet.skipped.clamp(max=max(context_length(model) - length, 0))
    with quickest_attention(model.device):
        states = trunk_of(model)(
            input_ids=sheet.ids,
            attention_mask=torch.ones_like(sheet.ids),
            position_ids=torch.arange(length, device=model.device) + skipped,
            use_cache=False,
            **({"matched": matched} if model.config._attn_implementation == "banded" else {}),
        )[0]
    return states.flatten(0, 1), matched


def _words(kind: Fact | Look) -> str:
    return kind.name.lower().replace("_", " ")
