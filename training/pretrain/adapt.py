"""Fitting a pretrained model to the game, with no training: one token a word, and fewer layers.

The result is still a stock model of its family.
"""

import copy
import re

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from agents.decoding.decoder import context_length, trunk_of
from agents.families.config import AgentConfig
from agents.rendering.encoding import start_of_text
from agents.rendering.words import SPECIAL_IDS, build_tokenizer
from training.pretrain.recall import recall_batch
from tree_tasks import InputError

COMMON_TOKENS = 20_000
"""A tokenizer numbers its tokens from the commonest."""


@torch.no_grad()
def with_single_tokens(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, *, k: int, name_pool: int
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Return a copy of the model with one token for each word of the game, and its tokenizer.

    The output layer starts at zero, and each word takes the embedding of an ordinary token.
    Names and actions take capitalised words that lie far apart. The two statuses take a line break and
    a full stop, after which a name is least coloured by what came before.
    """
    table = model.get_input_embeddings().weight
    statuses = [tokenizer.encode(f"a{text}", add_special_tokens=False)[-1] for text in "\n.!"]
    tokens = tokenizer.convert_ids_to_tokens(range(min(len(tokenizer), len(table))))
    ordinary = sorted(set(range(len(tokens))) - {*statuses, *tokenizer.all_special_ids})
    common = [i for i in ordinary[:COMMON_TOKENS] if re.fullmatch(r"[Ġ▁][A-Z][a-z]{2,}", tokens[i] or "")]
    count = k + 1 + name_pool
    if count > len(ordinary):
        raise InputError(f"the model has too few tokens for {name_pool:,} names; lower name_pool.")
    words = build_tokenizer(k, name_pool, context_length(model))
    pool = torch.tensor(common if count <= len(common) else ordinary)
    chosen = (
        (start_of_text(tokenizer) or [0]) * 2
        + statuses
        + pool[_far_apart(table[pool], table[statuses[:2]], count)].tolist()
    )

    config = copy.deepcopy(model.config)
    config.update({"vocab_size": len(words), "tie_word_embeddings": False})
    config.update({name: getattr(words, name) for name in SPECIAL_IDS})
    names = {module: name for name, module in model.named_modules()}
    weights = {f"{names[model.get_input_embeddings()]}.weight": table[chosen]}
    for name, weight in model.get_output_embeddings().named_parameters(names[model.get_output_embeddings()]):
        weights[name] = weight.new_zeros(len(words), *weight.shape[1:])
    adapted = _rebuilt(model, config, weights)
    earlier = AgentConfig.of(model)
    AgentConfig(k, name_pool, history=earlier.history if earlier else []).attach(adapted)
    return adapted, words


def with_layers(model: PreTrainedModel, count: int) -> PreTrainedModel:
    """Return a copy of the model with only its lowest `count` layers. Refuse more layers than it has."""
    config = copy.deepcopy(model.config)
    layer_count = model.config.num_hidden_layers
    if count > layer_count:
        raise InputError(f"keep_layers is {count}, but the model has only {layer_count}.")
    for name, value in vars(model.config).items():
        if isinstance(value, list) and len(value) == layer_count and "layer" in name:
            setattr(config, name, value[:count])
    if config.model_type == "gpt_neo":
        config.attention_types = [[config.attention_layers, 1]]
    config.num_hidden_layers = count
    return _rebuilt(model, config, {})


@torch.no_grad()
def induction_scores(model: PreTrainedModel) -> Float[Tensor, " layer"]:
    """Return how much each layer's best head attends from a name to the moves that followed it before.

    The text is random, and holds no tree and no rule. It refuses a model that lacks a single token for each
    name, or attention in some layer.
    """
    agent = AgentConfig.of(model)
    if not (agent and agent.name_pool):
        raise InputError("keep_layers auto needs single_tokens; give a number, or all.")
    generator = torch.Generator().manual_seed(0)
    ids, _ = recall_batch(generator, rows=8, triples=48, k=agent.k, name_pool=agent.name_pool)
    same = (ids[:, 2::3, None] == ids[:, None, 2::3]).tril(-1)
    implementation = model.config._attn_implementation
    model.set_attn_implementation("eager")
    attentions = trunk_of(model)(ids, attention_mask=torch.ones_like(ids), output_attentions=True).attentions
    model.set_attn_implementation(implementation)
    if len(attentions or ()) != model.config.num_hidden_layers:
        raise InputError("keep_layers auto needs attention in every layer; give a number, or all.")
    mass = [(layer[:, :, 2::3, 3::3] * same[:, None]).sum((0, 2, 3)) for layer in attentions]
    return torch.stack(mass).amax(1) / same.any(-1).sum()


def layers_through_induction(model: PreTrainedModel) -> int:
    """Count the layers up to and including the first whose induction score is at least 80% of the best.

    A layer's induction score is how much its best head attends from a name to the moves that followed it.
    """
    scores = induction_scores(model)
    return int((scores >= 0.8 * scores.max()).nonzero()[0]) + 1


def _far_apart(
    points: Float[Tensor, "token width"], taken: Float[Tensor, "taken width"], count: int
) -> list[int]:
    """Pick the indices of `count` points, each the least like any that is taken or was picked before."""
    centre = points.mean(0)
    points = F.normalize(points - centre, dim=1)
    likeness = (points @ F.normalize(taken - centre, dim=1).T).amax(1)
    chosen = []
    for _ in range(count):
        chosen.append(int(likeness.argmin()))
        likeness = torch.maximum(likeness, points @ points[chosen[-1]])
        likeness[chosen[-1]] = torch.inf
    return chosen


def _rebuilt(
    model: PreTrainedModel, config: PreTrainedConfig, replaced: dict[str, Tensor]
) -> PreTrainedModel:
    """Return a new model of `config` in evaluation mode, with the old one's weights except those `replaced`.

    Weights that it has no place for are dropped. It changes `config` in place if its activation is
    `gelu_new`, to the equal but faster `gelu_pytorch_tanh`.
    """
    if getattr(config, "activation_function", None) == "gelu_new":  # The same function, in one kernel.
        config.activation_function = "gelu_pytorch_tanh"
    with torch.random.fork_rng(devices=[]):
        rebuilt = type(model)(config)
    weights = model.state_dict() | replaced
    rebuilt.load_state_dict({name: weights[name] for name in rebuilt.state_dict()})
    return rebuilt.eval()
