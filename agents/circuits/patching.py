"""The first intervention: at a decision, chosen heads give the outputs that they gave somewhere else."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from agents.circuits.heads import Anatomy, Gates, integrated_gradients, intervening
from agents.circuits.probes import DEAD_END, EXHAUSTED, Probe
from agents.circuits.roles import Pair, Pairs, Role
from agents.circuits.schema import PATCHING, Head
from agents.decoding.decoder import Decoder, context_length
from agents.policies.constrained import ConstrainedPolicy
from tree_tasks import UP, InputError

Outputs = Float[Tensor, "layer probe branch head head_width"]
LogProbs = Float[Tensor, "probe action"]
TIE = 0.95
"""A head whose attribution is this part of a member's joins the set: to choose between them is arbitrary."""
MOST_PRUNED = 32
"""Up to this size, a set is also tried without each of its heads."""


class ProbeSet:
    """A model's activations on probes. Their context is cached, so that patching reruns only the decision.

    A decision is read at each branch of its `ActionTrie`: once, if an action is one token. `outputs` holds
    what each head gave there, `attention` where it looked, and `log_probs` the decision itself.
    """

    def __init__(self, policy: ConstrainedPolicy, anatomy: Anatomy, probes: Sequence[Probe]) -> None:
        """Run the model on the probes, and store its decisions with each head's outputs and attention.

        It refuses probes that do not fit in the context, or whose calls do not branch at the same tokens.
        """
        self.policy, self.probes = policy, list(probes)
        self.anatomy, self.device = anatomy, policy.model.device
        tries, numbers = zip(*(policy.table.trie_of(probe.rendering.calls) for probe in probes), strict=True)
        self._trie, self._branch_numbers = tries[0], torch.tensor(numbers)
        if any(trie.paths != self._trie.paths for trie in tries):
            raise InputError("the calls at these decisions part at different tokens; run them one at a time.")
        if any(branch.stem != trie.stem[: len(branch.stem)] for trie in tries for branch in trie.branches):
            raise InputError("the analysis cannot follow how this tokenizer spells the actions; lower k.")
        self.sequences = {row: probe.ids + tries[row].stem for row, probe in enumerate(probes)}
        if max(map(len, self.sequences.values())) > context_length(policy.model):
            raise InputError("the transcripts do not fit in the model's context; lower depth.")
        self._rerun = 1 + max(len(trie.stem) for trie in tries)
        """How many of each sequence's last tokens a forward pass runs again."""
        self._offsets = torch.tensor(
            [[len(branch.stem) - len(trie.stem) - 1 for branch in trie.branches] for trie in tries]
        )
        """Where each probe's branches are decided, counted from the end of its sequence."""
        self.has_wide_window = policy.backbone.family.from_scratch and (anatomy.window(0) or 0) > 2
        """Whether the first layer of a small model copies each move to the words after it."""
        self._decoder = Decoder(policy.model)
        self._decide()  # It fills the cache, with the quick implementation of attention.
        self._record()

    def _record(self) -> None:
        """Run the decisions, and store them with each head's outputs and attention."""
        outputs, attention = [], []
        with self.anatomy.using_attention("eager"), ExitStack() as hooks:
            for module in self.anatomy.projections:
                hooks.enter_context(module.register_forward_pre_hook(lambda _, args: outputs.append(args[0])))
            for module in self.anatomy.attentions:
                hooks.enter_context(
                    module.register_forward_hook(lambda _, __, out: attention.append(self._by_span(out[1])))
                )
            self.log_probs = self._decide()
        self.outputs: Outputs = self.anatomy.by_head(torch.stack(list(map(self._at_branches, outputs))))
        self.attention: Float[Tensor, "layer probe branch head span"] = torch.stack(attention)

    def gated(self, gates: Gates, source: Outputs) -> LogProbs:
        """Return each action's log-probability when the gated heads' outputs move towards `source`.

        A source with a single probe stands for every probe.
        """
        count, branches = self._offsets.shape
        rows = torch.arange(count).repeat_interleave(branches)
        where = rows.to(self.device), (self._rerun + self._offsets.flatten()).to(self.device)
        flat = source.expand(-1, count, -1, -1, -1).flatten(1, 2)
        with intervening(self.anatomy, gates, lambda: where, flat.__getitem__):
            return self._decide()

    def patched(self, heads: Iterable[Head], source: Outputs) -> LogProbs:
        """Return each action's log-probability at each probe when these heads' outputs come from `source`."""
        return self.gated(self.anatomy.mask(heads), source)

    def attention_on(self, label: str, branch: int = -1) -> Float[Tensor, "layer head probe"]:
        """Return each head's attention on the spans with that label."""
        return torch.einsum("lphs,ps->lhp", self.attention[:, :, branch], self._span_mask(label))

    def chance(self, label: str, branch: int = -1) -> Float[Tensor, "layer 1 probe"]:
        """Return the attention on that label of a head which attends evenly to all that its layer sees."""
        lengths = list(map(len, self.sequences.values()))
        behind = (torch.tensor(lengths) + self._offsets[:, branch])[:, None] - torch.arange(max(lengths))
        windows = [self.anatomy.window(layer) or torch.inf for layer in range(self.anatomy.layers)]
        visible = (behind >= 0) & (behind < torch.tensor(windows)[:, None, None])
        labelled = self._span_mask(label).gather(1, self._span_of_token)
        return ((visible * labelled).sum(-1) / visible.sum(-1))[:, None]

    def rows(self, *situations: str) -> list[int]:
        """Return the indices of the probes in these situations."""
        return [row for row, probe in enumerate(self.probes) if probe.situation in situations]

    @cached_property
    def tried(self) -> Bool[Tensor, "probe action"]:
        """Which actions were already taken at each probe's node."""
        return self.action_mask(probe.tried for probe in self.probes)

    def action_mask(self, chosen: Iterable[Sequence[int]]) -> Bool[Tensor, "probe action"]:
        """Return a mask of the actions that `chosen` lists for each probe."""
        return torch.tensor([[action in row for action in range(len(self._trie.paths))] for row in chosen])

    def _decide(self) -> LogProbs:
        """Run each probe's last tokens, and return each action's log-probability, summed along its path."""
        count = len(self.probes)
        hidden = self._decoder.hidden(self.sequences, [self._rerun] * count).unflatten(0, (count, -1))
        states = self._at_branches(hidden).flatten(0, 1)
        logits = self.policy.table.logits(self.policy.model, states, self._branch_numbers.flatten())
        width = max(len(branch.options) for branch in self._trie.branches)
        options = logits[:, :width].unflatten(0, (count, -1)).cpu().double().log_softmax(-1)
        steps = (torch.stack([options[:, *choice] for choice in path]) for path in self._trie.paths)
        return torch.stack([path.sum(0) for path in steps], -1)

    def _at_branches(self, by_token: Float[Tensor, "probe token *any"]) -> Float[Tensor, "probe branch *any"]:
        """Keep only the tokens at which a branch is decided."""
        return by_token[torch.arange(len(by_token))[:, None], self._offsets].float()

    def _span_mask(self, label: str) -> Float[Tensor, "probe span"]:
        """Return 1 for the spans with that label, and 0 for all others.

        With `has_wide_window`, an earlier move also lies in the status and the name after it, unless those
        are the current ones.
        """
        mask = torch.zeros(len(self.probes), self.attention.shape[-1])
        for row, probe in enumerate(self.probes):
            for span in probe.labelled(label):
                is_copied = self.has_wide_window and label == "earlier_moves" and span + 3 < len(probe.spans)
                mask[row, span : span + (3 if is_copied else 1)] = 1
        return mask

    @cached_property
    def _span_of_token(self) -> Tensor:
        """The index of each token's span. The stem of the coming call counts as one more span."""
        indices = []
        for probe, sequence in zip(self.probes, self.sequences.values(), strict=True):
            lengths = [*(len(span.tokens) for span in probe.spans), len(sequence) - len(probe.ids)]
            indices.append(torch.repeat_interleave(torch.tensor(lengths)))
        return torch.nn.utils.rnn.pad_sequence(indices, batch_first=True)

    def _by_span(self, weights: Float[Tensor, "probe head query slot"]) -> Tensor:
        """Sum a layer's attention at each branch over the cache slots of each span."""
        mask = self._decoder.mask.cpu()
        spans = self._span_of_token.gather(1, (mask.cumsum(1) - 1).clamp(min=0))
        weights = self._at_branches(weights.transpose(1, 2)).cpu() * mask[:, None, None]
        sums = weights.new_zeros(*weights.shape[:-1], max(len(probe.spans) for probe in self.probes) + 1)
        return sums.scatter_add(-1, spans[:, None, None].expand_as(weights), weights)


class MixedSample(ProbeSet):
    """Probes of every situation, on which heads are ablated. `frequency` counts each situation in play."""

    def __init__(
        self,
        policy: ConstrainedPolicy,
        anatomy: Anatomy,
        probes: Sequence[Probe],
        frequency: Counter[str],
        seed: int,
    ) -> None:
        """Run the model on the probes, and weight each by how often its situation arises, for `donors`."""
        super().__init__(policy, anatomy, probes)
        counts = torch.tensor([frequency[probe.situation] for probe in probes], dtype=torch.double)
        self._weights, self._seed = (counts / counts.sum()).float(), seed

    def donors(self, count: int) -> Outputs:
        """Return the heads' outputs at decisions drawn as they arise in play. An ablated head gives these."""
        generator = torch.Generator().manual_seed(self._seed)
        return self.outputs[:, torch.multinomial(self._weights, count, True, generator=generator)]

    def ablated(self, heads: Iterable[Head]) -> LogProbs:
        """Return each action's log-probability when these heads give what they gave at a random decision."""
        return self.patched(heads, self.donors(len(self.probes)))

    def right_move(self, log_probs: LogProbs) -> Float[Tensor, " probe"]:
        """Return the log-probability of making any move that depth-first search might make."""
        goes_up = torch.tensor([probe.situation in (DEAD_END, EXHAUSTED) for probe in self.probes])
        wrong = self.tried | goes_up[:, None]
        wrong[:, UP] = ~goes_up
        return log_probs.masked_fill(wrong, -torch.inf).logsumexp(-1)


class PatchedPairs(Pairs):
    """Pairs between which heads' outputs are patched, in two directions.

    Noising takes the fact from a probe, and denoising gives it to a counterfactual.
    """

    def __init__(self, policy: ConstrainedPolicy, anatomy: Anatomy, pairs: Iterable[Pair]) -> None:
        """Run the model on the probes and their counterfactuals, and note which actions each pair compares.

        If no pair names rivals, the right action is compared with all the others.
        """
        probes, counterfactuals, right, rivals = zip(*pairs, strict=True)
        self.anatomy = anatomy
        self.probes = ProbeSet(policy, anatomy, probes)
        self.counterfactuals = ProbeSet(policy, anatomy, counterfactuals)
        self._right = self.probes.action_mask([action] for action in right)
        self._rivals = self.probes.action_mask(rivals) if any(rivals) else ~self._right

    @cached_property
    def gap(self) -> Tensor:
        """How much higher the log-odds are in each probe than in its counterfactual."""
        return self._log_odds(self.probes.log_probs) - self._log_odds(self.counterfactuals.log_probs)

    @cached_property
    def outputs(self) -> Float[Tensor, "side layer pair branch head head_width"]:
        """The heads' outputs in the probes, and in their counterfactuals."""
        return torch.stack([self.probes.outputs, self.counterfactuals.outputs])

    def moved(self, heads: Iterable[Head]) -> Float[Tensor, "direction pair"]:
        """Return how far the log-odds move by noising and by denoising these heads."""
        return self._moved_by(self.anatomy.mask(heads))

    def attributions(self, among: Iterable[Head] | None = None) -> Float[Tensor, "layer head"]:
        """Return each head's share of the gap, as the heads `among` (or all) are patched together."""
        gates = self.anatomy.mask(self.anatomy.heads if among is None else among)
        return integrated_gradients(self._moved_by, gates) / float(self.gap.mean())

    def attending_heads(self, role: Role) -> list[Head]:
        """Return the heads that look at the role's fact on either side, those that look most first."""
        excess: dict[Head, float] = {}
        labels = role.labels
        if self.probes.has_wide_window and "earlier_moves" in labels:  # The current words hold the last one.
            labels += ("current_status", "current_name")
        for probes in (self.probes, self.counterfactuals):
            for label in labels:
                attention = probes.attention_on(label, role.branch).mean(-1)
                chance = probes.chance(label, role.branch).mean(-1)
                for head in map(tuple, above_chance(attention, chance).nonzero().tolist()):
                    excess[head] = max(excess.get(head, 0), float((attention - chance)[head]))
        return sorted(excess, key=lambda head: -excess[head])

    def smallest_set(self, among: Sequence[Head]) -> tuple[list[Head], list[Head]]:
        """Return the fewest of these heads that carry nearly what they all do, and all of them by rank.

        Attribution only ranks them: real patching decides. Heads that nearly tie with the weakest member join
        the set, and it is empty if no heads help.
        """
        scores = self.attributions(among)
        ranking = sorted(among, key=lambda head: -scores[head])
        helpful = [head for head in ranking if scores[head] > 0]
        target = PATCHING.completeness * min(self.faithfulness(helpful), 1)
        if target <= 0:
            return [], ranking
        size = bisect_left(
            range(len(helpful)), True, 1, key=lambda n: self.faithfulness(helpful[:n]) >= target
        )
        chosen = helpful[:size]
        if size in range(2, MOST_PRUNED + 1):
            for head in chosen[::-1]:
                fewer = [other for other in chosen if other != head]
                if self.faithfulness(fewer) >= target:
                    chosen = fewer
        return chosen + [head for head in helpful[size:] if scores[head] >= TIE * scores[chosen[-1]]], ranking

    def _moved_by(self, gates: Gates) -> Float[Tensor, "direction pair"]:
        """Return how far the log-odds move towards the other side's, when gated heads give its outputs."""
        real, changed = self.probes, self.counterfactuals
        noising = self._log_odds(real.log_probs) - self._log_odds(real.gated(gates, changed.outputs))
        denoising = self._log_odds(changed.gated(gates, real.outputs)) - self._log_odds(changed.log_probs)
        return torch.stack([noising, denoising])

    def _log_odds(self, log_probs: LogProbs) -> Tensor:
        """Return the log-odds of each pair's right action against its rivals."""
        return log_probs[self._right] - log_probs.masked_fill(~self._rivals, -torch.inf).logsumexp(-1)


def above_chance(attention: Tensor, chance: Tensor) -> Tensor:
    """Return where the odds of `attention` are high enough beside a uniform head's to count as looking."""
    return (attention * (1 - chance) >= PATCHING.attention_odds * chance * (1 - attention)) & (chance > 0)
