"""The paper's model: one layer of two heads on one-hot transitions, with no positions and no MLP.

At step h, over the steps j up to h:

    history[j] = softmax over j of B[previous_node[j], node[h]]
    failure[j] = softmax over j of C[label[j], label[h]]
    logits     = sum over j of history[j] * P[:, previous_action[j]] + failure[j] * Q[:, label[j]]

The last row of B and the last column of P are for the fillers in the first transition.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from agents.decoding.decoder import Sequences, is_hooked
from agents.rendering.transitions import unpacked
from tree_tasks.game.moves import STATUSES, UP
from tree_tasks.game.tasks import MAX_NODES


class PaperConfig(PreTrainedConfig):
    model_type = "tree_tasks_paper"
    k: int = 3
    name_pool: int = 131
    train_up_row: bool = False
    """Otherwise P's row for `up` stays zero."""
    num_hidden_layers: int = 1
    num_attention_heads: int = 2
    max_position_embeddings: int = 4 * MAX_NODES


class Attention(nn.Module):
    def __init__(self, config: PaperConfig) -> None:
        super().__init__()
        self.config = config
        self.B = nn.Parameter(torch.zeros(config.name_pool + 1, config.name_pool + 1))
        self.C = nn.Parameter(torch.zeros(len(STATUSES), len(STATUSES)))
        self.output = Output(config)

    def forward(
        self, ids: Int[Tensor, "row token"], visible: Bool[Tensor, "row query token"]
    ) -> tuple[Float[Tensor, "row query action"], Float[Tensor, "row head query token"]]:
        """The queries are the last tokens."""
        before, action, node, label = unpacked(ids, self.config.k, self.config.name_pool)
        history, failure = (
            matrix.flatten().index_select(0, cells.flatten()).view(cells.shape)
            for matrix, keys, queries in ((self.B, before, node), (self.C, label, label))
            for cells in [keys[:, None] * len(matrix) + queries[:, -visible.shape[1] :, None]]
        )
        weights = torch.stack([history, failure], 1).masked_fill(~visible[:, None], -torch.inf).softmax(-1)
        values = F.one_hot(torch.stack([action, label], 1), self.config.k + 2).to(weights)
        return self.output((weights @ values).transpose(1, 2).flatten(2)), weights


class Output(nn.Module):
    """P and Q side by side, as an attention layer's output projection."""

    def __init__(self, config: PaperConfig) -> None:
        super().__init__()
        self.train_up_row = config.train_up_row
        self.P = nn.Parameter(torch.zeros(config.k + 1, config.k + 2))
        self.Q = nn.Parameter(torch.zeros(config.k + 1, len(STATUSES)))

    @property
    def weight(self) -> Float[Tensor, "action width"]:
        trained = (torch.arange(len(self.P), device=self.P.device) != UP) | self.train_up_row
        return torch.cat([self.P * trained[:, None], F.pad(self.Q, (0, self.P.shape[1] - len(STATUSES)))], 1)

    def forward(self, heads: Float[Tensor, "*any width"]) -> Float[Tensor, "*any action"]:
        return F.linear(heads, self.weight)


class Trunk(nn.Module):
    """Its hidden states are already the logits. Its cache holds the tokens themselves."""

    def __init__(self, config: PaperConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList([nn.ModuleDict({"attention": Attention(config)})])
        self.norm = nn.Identity()

    @property
    def attention(self) -> Any:
        return self.get_submodule("layers.0.attention")

    def forward(
        self, input_ids: Tensor, attention_mask: Any = None, cache: Any = None, **_: object
    ) -> tuple[Tensor]:
        ids = input_ids
        fresh = input_ids[:, None, :, None]
        if cache is not None:
            ids = cache.update(fresh, fresh, 0)[0][:, 0, :, 0]
        slots = torch.arange(ids.shape[1], device=ids.device)
        behind = (slots[-input_ids.shape[1] :, None] - slots)[None]
        real = True if attention_mask is None else attention_mask[:, None].bool()
        return (self.norm(self.attention(ids, (behind > 0) & real | (behind == 0))[0]),)


class ActionLogits(nn.Module):
    """An output layer that changes nothing, for code that expects one."""

    bias = None

    def __init__(self, actions: int) -> None:
        super().__init__()
        self.in_features = actions

    @property
    def weight(self) -> Float[Tensor, "action action"]:
        return torch.eye(self.in_features)

    def forward(self, logits: Tensor) -> Tensor:
        return logits


class PaperModel(PreTrainedModel, GenerationMixin):
    config: PaperConfig
    base_model_prefix = "model"

    def __init__(self, config: PaperConfig) -> None:
        super().__init__(config)
        self.model = Trunk(config)
        self.lm_head = ActionLogits(config.k + 1)
        self.post_init()

    def forward(self, input_ids: Tensor, **inputs: Any) -> CausalLMOutput:
        return CausalLMOutput(logits=self.lm_head(self.model(input_ids, **inputs)[0]))

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head

    def matrices(self) -> dict[str, Tensor]:
        """B, C, P and Q, by name."""
        return {name[-1]: weight for name, weight in self.model.named_parameters()}


class PaperDecoder:
    """Transcripts of one length need no cache: only the last query is computed. See `Decoder.hidden`."""

    def __init__(self, model: PaperModel) -> None:
        self._model = model
        self._modules = list(model.modules())

    def can_run(self, sequences: Sequences) -> bool:
        return len(set(map(len, sequences.values()))) == 1 and not is_hooked(*self._modules)

    def hidden(self, sequences: Sequences) -> Float[Tensor, "row action"]:
        ids = torch.from_numpy(np.array(list(sequences.values()))).to(self._model.device)
        logits: Tensor = self._model.model.attention(ids, ids.new_ones(1, 1, 1, dtype=torch.bool))[0][:, 0]
        return logits


AutoConfig.register(PaperConfig.model_type, PaperConfig)
AutoModelForCausalLM.register(PaperConfig, PaperModel)
