"""The warm-up's losses, and the aids that teach recall.

A linear reader must find facts in the model's state, such as whether an entry was called before. Gates
must fire throughout a reply where such a fact holds. And cues, which are added to the state, ask for a kind
of call, such as an entry that was called. Without a cue, the model writes uniformly random calls.
"""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from transformers import PreTrainedModel

from agents.decoding.banded import Matched
from agents.decoding.decoder import context_length, trunk_of
from agents.decoding.layers import blocks_of
from training.pretrain.looking import Head, aptest_heads, look_losses
from training.pretrain.walks import Cues, Fact, Gates, Lesson, Look, Target

LOOK_WEIGHT, EVENNESS_WEIGHT, COPY_WEIGHT = 0.5, 0.15, 0.5
MOST_NUMBERS = 5
FIRING, SILENT = 4.0, -2.0
"""What a gate should read where its fact holds, and at most elsewhere."""
GATE_SCALE, GATE_WEIGHT, PARTING_WEIGHT = 5.0, 0.1, 20.0

Losses = dict[str, Float[Tensor, " item"]]


class Aids(nn.Module):
    """In the block `level`, the reader gets the input, the gates the MLP's input, and the cues the output."""

    def __init__(self, width: int, level: int) -> None:
        super().__init__()
        self.reader = nn.Linear(width, len(Fact) + MOST_NUMBERS)
        self.cues = nn.Parameter(0.15 * torch.randn(len(Cues._fields), width))
        self.gates = nn.Linear(width, len(Gates._fields), bias=False)
        self.level = level
        self.heads: dict[Look, list[Head]] = {}

    def gate_weights(self) -> Float[Tensor, "gate width"]:
        """An MLP's input is small, so the gates would learn slowly without the scale."""
        return GATE_SCALE * self.gates.weight

    @torch.no_grad()
    def choose_heads(self, model: PreTrainedModel, samples: Iterable[Lesson]) -> None:
        passes = ((_passed(model, taught)[1], taught) for taught in samples if taught.looks)
        self.heads = aptest_heads(passes, self.level)

    def losses(self, model: PreTrainedModel, taught: Lesson) -> Losses:
        positions = torch.tensor([target.position for target in taught.targets], device=model.device)
        cues = torch.tensor([target.cues for target in taught.targets], device=model.device).float()
        read: list[Tensor] = []

        def keep(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            read.append(inputs[0][0])

        def cue(_: nn.Module, __: object, output: Tensor | tuple[Tensor, ...]) -> Tensor | tuple[Tensor, ...]:
            states = output[0] if isinstance(output, tuple) else output
            size = states[0, positions].detach().float().square().mean(-1, keepdim=True).sqrt()
            cued = states.index_add(1, positions, (size * (cues @ self.cues)).to(states.dtype)[None])
            return (cued, *output[1:]) if isinstance(output, tuple) else cued

        block = blocks_of(model)[self.level]
        with (
            block.register_forward_pre_hook(keep),
            getattr(block, "mlp", block).register_forward_pre_hook(keep),
            block.register_forward_hook(cue),
        ):
            states, matched = _passed(model, taught)
        logits = model.get_output_embeddings()(states[[*positions.tolist(), *taught.copies]]).float()
        in_replies, in_names = logits.log_softmax(-1).split([len(positions), len(taught.copies)])
        losses = _reply_losses(in_replies, taught.targets, positions)
        following = positions.new_tensor([taught.ids[position + 1] for position in taught.copies])
        losses["copies"] = COPY_WEIGHT * F.nll_loss(in_names, following, reduction="none")
        for fact in Fact:
            losses[_words(fact)] = self._reading_losses(
                read[0], [each for each in taught.facts if each[1] is fact]
            )
        numbers = [
            (position, len(Fact) + at, was) for position, at, was in taught.numbers if at < MOST_NUMBERS
        ]
        losses["number was called"] = self._reading_losses(read[0], numbers)
        losses["gates"] = self._gate_losses(read[1], taught)
        for look, heads in self.heads.items():
            if heads:
                each = [look_losses(matched, taught, look, head) for head in heads]
                losses[f"look at {_words(look)}"] = LOOK_WEIGHT * torch.cat(each)
        return losses

    def _gate_losses(self, inputs: Float[Tensor, "token width"], taught: Lesson) -> Tensor:
        """For each token. Those at which calls part count most. Without recall, there is none."""
        holds = torch.zeros(len(inputs), len(Gates._fields), dtype=torch.bool)
        for position, gates in taught.gates.items():
            holds[position] = torch.tensor(gates)
        weights = torch.full([len(inputs)], GATE_WEIGHT)
        weights[[target.position for target in taught.targets if len(target.shares) > 1]] *= PARTING_WEIGHT
        read = inputs.float() @ self.gate_weights().T
        errors = torch.where(holds.to(read.device), read - FIRING, F.relu(read - SILENT))
        return (weights.to(read) * errors.square().sum(1))[: len(inputs) if taught.gates else 0]

    def _reading_losses(
        self, states: Float[Tensor, "token width"], asked: Sequence[tuple[int, int, bool]]
    ) -> Tensor:
        """Each question has a position, one of the reader's outputs and the true answer."""
        found = states[[position for position, _, _ in asked]].float()
        outputs = self.reader(F.layer_norm(found, found.shape[-1:]))
        answers = outputs[range(len(asked)), [int(output) for _, output, _ in asked]]
        truth = answers.new_tensor([answer for _, _, answer in asked])
        return F.binary_cross_entropy_with_logits(answers, truth, reduction="none")


def _reply_losses(
    log_probs: Float[Tensor, "target token"], targets: list[Target], positions: Tensor
) -> Losses:
    """For each reply: what is outside the valid calls and the asked ones, and how uneven a free one is."""
    options = [(row, *option) for row, target in enumerate(targets) for option in target.shares.items()]
    columns = zip(*options, strict=True)
    rows, tokens, shares = (torch.tensor(column, device=log_probs.device) for column in columns)
    taken = log_probs[rows, tokens]
    by_target = log_probs.new_zeros(len(targets))
    valid = by_target.index_add(0, rows, taken.exp()).clamp(min=1e-30).log()
    divergences = by_target.index_add(0, rows, shares * (shares.log() - taken)) + valid
    is_asked = taken.new_tensor(
        [token in (targets[row].asked or targets[row].shares) for row, token, _ in options]
    )
    met = by_target.index_add(0, rows, taken.exp() * is_asked).clamp(min=1e-30).log()
    is_free = taken.new_tensor([not any(target.cues) for target in targets])
    replies = (positions.diff(prepend=positions[:1] - 2) > 1).cumsum(0) - 1
    by_reply = valid.new_zeros(int(replies[-1]) + 1)
    return {
        "syntax": by_reply.index_add(0, replies, -valid),
        "cues": by_reply.index_add(0, replies, valid - met),
        "evenness": by_reply.index_add(0, replies, EVENNESS_WEIGHT * divergences * is_free),
    }


def _passed(model: PreTrainedModel, taught: Lesson) -> tuple[Float[Tensor, "token width"], Matched]:
    """Only banded attention gives its queries and keys."""
    matched: Matched = []
    ids = torch.tensor([taught.ids], device=model.device)
    gaps = ids.new_tensor([[taught.gaps.get(position, 0) for position in range(len(taught.ids))]])
    skipped = gaps.cumsum(1).clamp(max=max(context_length(model) - len(taught.ids), 0))
    states = trunk_of(model)(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        position_ids=torch.arange(len(taught.ids), device=model.device) + skipped,
        use_cache=False,
        **({"matched": matched} if model.config._attn_implementation == "banded" else {}),
    )[0]
    return states[0], matched


def _words(kind: Fact | Look) -> str:
    return kind.name.lower().replace("_", " ")
