"""A model's activations on probes. Their context is cached, so an intervention reruns only the decision."""

import copy
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from agents.circuits.anatomy import Anatomy, Head, recording
from agents.circuits.engine import Gates, intervening
from agents.circuits.probes import Probe
from agents.decoding.decoder import Decoder, context_length
from agents.policies.action_trie import ActionTrie
from agents.policies.constrained import ConstrainedPolicy
from tree_tasks.errors import InputError

Outputs = Float[Tensor, "layer probe branch head head_width"]
LONG = 300
"""Transcripts of more tokens are read one at a time, since padding would take most of the work."""


class ProbeSet:
    """A decision is read at each branch of its `ActionTrie`: once, if an action is one token.

    `outputs` holds what each head gave there, and `log_probs` the decision itself.
    """

    def __init__(
        self,
        policy: ConstrainedPolicy,
        anatomy: Anatomy,
        probes: Sequence[Probe],
        like: "ProbeSet | None" = None,
    ) -> None:
        """`like` has as many probes, which begin as these do. Its cache saves time."""
        self.policy = policy
        self.anatomy = anatomy
        self.probes = list(probes)
        tries, numbers = zip(*(policy.table.trie_of(probe.rendering.calls) for probe in probes), strict=True)
        if any(trie.paths != tries[0].paths for trie in tries):
            raise InputError("the calls at these decisions part at different tokens; run them one at a time.")
        if any(branch.stem != trie.stem[: len(branch.stem)] for trie in tries for branch in trie.branches):
            raise InputError(
                "this tokenizer spells the actions in a way that the analysis cannot follow; lower k."
            )
        self.trie: ActionTrie = tries[0]
        """That of the first probe. The others' have the same shape."""
        self.branches = torch.tensor(numbers)
        """For each probe, the numbers of its branches in the policy's table."""
        self.device = policy.model.device
        self.sequences = {row: probe.ids + tries[row].stem for row, probe in enumerate(probes)}
        self._read = 1 + max(len(trie.stem) for trie in tries)
        self.offsets = torch.tensor(
            [[len(branch.stem) - len(trie.stem) - 1 for branch in trie.branches] for trie in tries],
            device=self.device,
        )
        """Where each probe's branches are decided, counted from the end of its sequence."""
        if max(map(len, self.sequences.values())) > context_length(policy.model):
            raise InputError("the transcripts do not fit in the model's context; lower depth.")
        self._decoder: Decoder = like._decoder if like else Decoder(policy.model)
        if max(map(len, self.sequences.values())) > LONG:
            self._decoder = self._decoder.having_read(self.sequences)
        elif like:
            self._decoder = self._decoder.fork()
        self._standing: list[tuple[Gates, Outputs]] = []
        self._hidden()
        self._record()

    def _record(self) -> None:
        anatomy, at = self.anatomy, self._at_branches
        with (
            anatomy.showing_attention(),
            recording(anatomy.projections, lambda inputs, _: at(anatomy.by_head(inputs[0]))) as outputs,
            recording(anatomy.mlps, lambda _, output: at(output)) as mlps,
            recording([anatomy.final_norm], lambda inputs, _: at(inputs[0])) as stream,
            recording(anatomy.attentions, lambda _, output: self._by_span(output[1])) as attention,
        ):
            self.logits = self.run()
        self.log_probs = self.to_log_probs(self.logits)
        self.outputs: Outputs = torch.stack(outputs)
        self.mlp_outputs = mlps
        self.stream = stream[0]
        self.attention: Float[Tensor, "layer probe branch head span"] = torch.stack(attention)

    def run(self, *changes: tuple[Gates, Outputs]) -> Float[Tensor, "probe branch option"]:
        """The logits at each branch. A source with a single row stands for every probe."""
        rows = torch.arange(len(self.probes), device=self.device)
        where = rows.repeat_interleave(self.offsets.shape[1]), self._read + self.offsets.flatten()
        with ExitStack() as hooks:
            for gates, source in (*changes, *self._standing):
                flat = source.expand(-1, len(rows), -1, -1, -1).flatten(1, 2)
                hooks.enter_context(intervening(self.anatomy, gates, lambda: where, flat.__getitem__))
            return self.branch_logits(self._at_branches(self._hidden()))

    def patched(self, heads: Iterable[Head], source: Outputs) -> Float[Tensor, "probe action"]:
        """The log-probabilities when these heads' outputs come from `source`."""
        return self.to_log_probs(self.run((self.anatomy.mask(heads), source)))

    def without(self, heads: Iterable[Head], source: Outputs) -> "ProbeSet":
        """The same probes in a model whose heads always give those outputs."""
        other = copy.copy(self)
        other._standing = [*self._standing, (self.anatomy.mask(heads), source)]
        other._record()
        return other

    def attention_on(self, label: str, branch: int = -1) -> Float[Tensor, "layer head probe"]:
        """Each head's attention on the spans with that label."""
        return torch.einsum("lphs,ps->lhp", self.attention[:, :, branch], self._spans(label))

    def chance(self, label: str, branch: int = -1) -> Float[Tensor, "layer 1 probe"]:
        """That of a head which spreads its attention over all that its layer can see."""
        ends = torch.tensor([len(ids) for ids in self.sequences.values()])
        behind = (ends + self.offsets[:, branch].cpu())[:, None] - torch.arange(self._owners.shape[1])
        labelled = self._spans(label).gather(1, self._owners.cpu())
        windows = torch.tensor(
            [self.anatomy.window(layer) or 1 << 30 for layer in range(self.anatomy.layers)]
        )
        visible = (behind >= 0) & (behind < windows[:, None, None])
        return ((visible * labelled).sum(-1) / visible.sum(-1))[:, None]

    def rows(self, *situations: str) -> list[int]:
        return [row for row, probe in enumerate(self.probes) if probe.situation in situations]

    @cached_property
    def tried(self) -> Bool[Tensor, "probe action"]:
        actions = range(len(self.trie.paths))
        return torch.tensor([[action in probe.tried for action in actions] for probe in self.probes])

    def branch_logits(
        self, hidden: Float[Tensor, "probe branch width"], rows: slice = slice(None)
    ) -> Float[Tensor, "probe branch option"]:
        logits = self.policy.table.logits(
            self.policy.model, hidden.flatten(0, 1), self.branches[rows].flatten()
        )
        return logits.unflatten(0, hidden.shape[:2])[..., : self.trie.used.shape[1]].cpu()

    def to_log_probs(self, logits: Float[Tensor, "probe branch option"]) -> Float[Tensor, "probe action"]:
        each = logits.double().log_softmax(-1)
        paths = self.trie.paths
        return torch.stack([torch.stack([each[:, *choice] for choice in path]).sum(0) for path in paths], -1)

    def _spans(self, label: str) -> Float[Tensor, "probe span"]:
        mask = torch.zeros(len(self.probes), self.attention.shape[-1])
        for row, probe in enumerate(self.probes):
            mask[row, probe.labelled(label)] = 1
        return mask

    @cached_property
    def _owners(self) -> Tensor:
        """Each token's span. The stem of the coming action counts as one more."""
        lengths = (
            [*(len(span.tokens) for span in probe.spans), len(self.sequences[row]) - len(probe.ids)]
            for row, probe in enumerate(self.probes)
        )
        owners = [torch.repeat_interleave(torch.tensor(each)) for each in lengths]
        return torch.nn.utils.rnn.pad_sequence(owners, batch_first=True).to(self.device)

    def _hidden(self) -> Tensor:
        counts = [self._read] * len(self.probes)
        return self._decoder.hidden(self.sequences, counts).unflatten(0, (len(self.probes), -1))

    def _at_branches(self, tensor: Tensor) -> Tensor:
        rows = torch.arange(len(tensor), device=self.device)[:, None]
        return tensor[rows, self.offsets].float()

    def _by_span(self, weights: Float[Tensor, "probe head query slot"]) -> Tensor:
        mask = self._decoder.mask
        owners = self._owners.gather(1, (mask.cumsum(1) - 1).clamp(min=0))
        weights = self._at_branches(weights.transpose(1, 2)) * mask[:, None, None]
        sums = weights.new_zeros(*weights.shape[:-1], max(len(probe.spans) for probe in self.probes) + 1)
        return sums.scatter_add(-1, owners[:, None, None].expand_as(weights), weights).cpu()
