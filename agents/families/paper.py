"""The paper's model: one layer of two heads on one-hot transitions, with no positions and no MLP.

At step h, over the steps j up to h:

    history[j] = softmax over j of B[previous_node[j], node[h]]
    failure[j] = softmax over j of C[label[j], label[h]]
    logits     = sum over j of history[j] * P[:, previous_action[j]] + failure[j] * Q[:, label[j]]

The last row of B and the last column of P are for the fillers in the first transition.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import Cache
from transformers.modeling_outputs import CausalLMOutput

from tree_tasks.game.moves import STATUSES, UP
from tree_tasks.game.tasks import MAX_NODES


class PaperConfig(PreTrainedConfig):
    """The sizes of the paper's model."""

    model_type = "tree_tasks_paper"
    k: int = 3
    name_pool: int = 131
    train_up_row: bool = False
    """Otherwise P's row for `up` stays zero."""
    forgets: bool = False
    """Whether P and Q have one more row, for `forget()`."""
    num_hidden_layers: int = 1
    num_attention_heads: int = 2
    max_position_embeddings: int = 4 * MAX_NODES


class PaperAttention(nn.Module):
    """The history head, whose scores are in B, and the failure head, whose scores are in C."""

    def __init__(self, config: PaperConfig) -> None:
        """Make the score matrices B and C and the output projection, all zero."""
        super().__init__()
        self.config = config
        self.B = nn.Parameter(torch.zeros(config.name_pool + 1, config.name_pool + 1))
        self.C = nn.Parameter(torch.zeros(len(STATUSES), len(STATUSES)))
        self.output = PaperOutput(config)

    def forward(
        self, ids: Int[Tensor, "row token"], visible: Bool[Tensor, "row query token"]
    ) -> tuple[Float[Tensor, "row query action"], Float[Tensor, "row head query token"]]:
        """Return the logits and the attention weights at the last tokens, one for each query in `visible`."""
        pool, k = self.config.name_pool, self.config.k
        # This takes apart what `TransitionFormat` packs into a token.
        previous_node, action, node, label = torch.unravel_index(ids, (pool + 1, k + 2, pool, len(STATUSES)))

        def scores(matrix: Tensor, keys: Tensor, queries: Tensor) -> Tensor:
            """Return `matrix[key, query]` for each pair of a query and a key in a row."""
            cells = keys[:, None] * len(matrix) + queries[:, -visible.shape[1] :, None]
            return matrix.flatten().index_select(0, cells.flatten()).view(cells.shape)

        history, failure = scores(self.B, previous_node, node), scores(self.C, label, label)
        weights = torch.stack([history, failure], 1).masked_fill(~visible[:, None], -torch.inf).softmax(-1)
        values = F.one_hot(torch.stack([action, label], 1), k + 2).to(weights)
        return self.output((weights @ values).transpose(1, 2).flatten(2)), weights


class PaperOutput(nn.Module):
    """P and Q side by side, as an attention layer's output projection."""

    def __init__(self, config: PaperConfig) -> None:
        super().__init__()
        self.train_up_row = config.train_up_row
        self.P = nn.Parameter(torch.zeros(config.k + 1 + config.forgets, config.k + 2))
        self.Q = nn.Parameter(torch.zeros(len(self.P), len(STATUSES)))

    @property
    def weight(self) -> Float[Tensor, "action width"]:
        """The projection's matrix. P's row for `up` is zero in it unless that row trains."""
        trained = (torch.arange(len(self.P), device=self.P.device) != UP) | self.train_up_row
        return torch.cat([self.P * trained[:, None], F.pad(self.Q, (0, self.P.shape[1] - len(STATUSES)))], 1)

    def forward(self, heads: Float[Tensor, "*any width"]) -> Float[Tensor, "*any action"]:
        """Return the actions' logits, from what the two heads have read."""
        return F.linear(heads, self.weight)


class PaperTrunk(nn.Module):
    """The one layer, laid out as in a stock model. Its hidden states are already the logits."""

    def __init__(self, config: PaperConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList([nn.ModuleDict({"attention": PaperAttention(config)})])
        self.norm = nn.Identity()

    @property
    def attention(self) -> nn.Module:
        """The layer's `PaperAttention`."""
        return self.get_submodule("layers.0.attention")

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, cache: Cache | None = None, **_: object
    ) -> tuple[Tensor]:
        """Return the logits at each of `input_ids`. The cache holds the earlier tokens themselves."""
        ids = input_ids
        if cache is not None:
            as_keys = input_ids[:, None, :, None]
            ids = cache.update(as_keys, as_keys, 0)[0][:, 0, :, 0]
        slots = torch.arange(ids.shape[1], device=ids.device)
        distance = (slots[-input_ids.shape[1] :, None] - slots)[None]
        is_token = True if attention_mask is None else attention_mask[:, None].bool()
        logits, _weights = self.attention(ids, ((distance > 0) & is_token) | (distance == 0))
        return (self.norm(logits),)


class IdentityHead(nn.Identity):
    """An output layer that changes nothing, for code that expects one."""

    bias = None

    def __init__(self, actions: int) -> None:
        super().__init__()
        self.in_features = actions

    @property
    def weight(self) -> Float[Tensor, "action action"]:
        """The identity matrix."""
        return torch.eye(self.in_features)


class PaperModel(PreTrainedModel, GenerationMixin):
    """The paper's model as a causal language model, whose outputs are the k + 1 actions."""

    config: PaperConfig
    base_model_prefix = "model"

    def __init__(self, config: PaperConfig) -> None:
        super().__init__(config)
        self.model = PaperTrunk(config)
        self.lm_head = IdentityHead(config.k + 1 + config.forgets)
        self.post_init()

    def forward(self, input_ids: Tensor, **inputs: object) -> CausalLMOutput:
        """Return the actions' logits at each token."""
        return CausalLMOutput(logits=self.lm_head(self.model(input_ids, **inputs)[0]))

    def get_output_embeddings(self) -> nn.Module:
        """Return the output layer, which changes nothing."""
        return self.lm_head

    def add_forget(self) -> None:
        """Give P and Q a row of zeros for the action `forget()`."""
        self.config.forgets = True
        self.lm_head.in_features += 1
        for name in "PQ":
            weight = self.matrices()[name]
            weight.data = F.pad(weight.data, (0, 0, 0, 1))

    def matrices(self) -> dict[str, Tensor]:
        """Return B, C, P and Q, by name."""
        return {name[-1]: weight for name, weight in self.model.named_parameters()}


AutoConfig.register(PaperConfig.model_type, PaperConfig)
AutoModelForCausalLM.register(PaperConfig, PaperModel)
