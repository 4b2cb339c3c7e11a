"""The warm-up's last step, which joins each gate to each steering vector by a neuron that is switched off.

Such a *switch* fires where its gate's fact holds, and adds its steering vector times a weight. That weight
starts at zero, so reward alone decides which vector is added when, and with which sign. Without switches,
PPO would have to find the vectors among millions of weights.
"""

from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import PreTrainedModel

from agents.decoding.decoder import plain_states
from agents.decoding.passes import blocks_of
from training.chat_warmup.examples import Gates, Steering, WarmUpExample
from training.chat_warmup.losses import FIRING, GATE_SCALE, AuxiliaryHeads

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
"""Their MLPs are gated, and have the same names for their parts. Other models get no switches."""
SWITCH_COUNT = len(Gates._fields) * len(Steering._fields)
SWITCH_STEP, BIAS_STEP = 0.1, 0.004
"""How far the steps on one rollout can move a switch's strength, and the input of any other neuron."""
LOWEST_RATE = 1e-5


@torch.no_grad()
def add_switches(
    model: PreTrainedModel, heads: AuxiliaryHeads, examples: Iterable[WarmUpExample], rate: float
) -> None:
    """Replace the steered layer's least active neurons by switches, and rescale one input to act as a bias.

    A switch is an MLP neuron that fires on a gate's fact and adds a steering vector, at first with weight 0.
    `rate` is PPO's learning rate summed over one rollout. Types outside `MODEL_TYPES` are left as they are.
    """
    if model.config.model_type not in MODEL_TYPES:
        return
    block = blocks_of(model)[heads.layer]
    gate, up, down = (block.get_parameter(f"mlp.{name}_proj.weight") for name in ("gate", "up", "down"))
    inputs, activity, outputs = _activations_in_replies(model, block, examples)
    gates, vectors = GATE_SCALE * heads.gates.weight, heads.steering
    effects = activity.square().mean(0).sqrt() * down.norm(dim=0)
    neurons = effects.argsort()[:SWITCH_COUNT]
    scale = SWITCH_STEP * outputs.square().mean().sqrt() / (FIRING * BIAS_STEP)
    gate[neurons] = gates.repeat_interleave(len(vectors), 0)
    up[neurons] = 0.0
    down[:, neurons] = scale * vectors.repeat(len(gates), 1).T
    _enlarge_steadiest_input(block, inputs, BIAS_STEP / max(rate, LOWEST_RATE))


@torch.no_grad()
def turn_off_switches(model: PreTrainedModel, train_layers: int) -> None:
    """Zero the switch neurons of a trained agent. They began at zero, so their small norm finds them."""
    weights = blocks_of(model)[-train_layers].get_parameter("mlp.up_proj.weight")
    weights[weights.norm(dim=1).argsort()[:SWITCH_COUNT]] = 0.0


def _activations_in_replies(
    model: PreTrainedModel, block: nn.Module, examples: Iterable[WarmUpExample]
) -> list[Tensor]:
    """Return the block's MLP inputs, neuron activity and outputs, at the examples' reply tokens only."""
    inputs, activity, outputs = (list[Tensor]() for _ in range(3))
    in_reply = list[bool]()
    mlp, down_proj = block.get_submodule("mlp"), block.get_submodule("mlp.down_proj")
    with (
        mlp.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0])),
        down_proj.register_forward_pre_hook(lambda _, arguments: activity.append(arguments[0][0])),
        block.register_forward_hook(lambda _, __, states: outputs.append(states[0])),
    ):
        for example in examples:
            plain_states(model, torch.tensor([example.ids], device=model.device))
            positions = {target.position for target in example.targets}
            in_reply += [position in positions for position in range(len(example.ids))]
    return [torch.cat(states)[in_reply] for states in (inputs, activity, outputs)]


def _enlarge_steadiest_input(block: nn.Module, inputs: Float[Tensor, "token width"], size: float) -> None:
    """Scale the MLP's most constant input up to `size` and its weights down, which keeps the output.

    That input then serves as a bias, and rules a switch's steps. Otherwise each step would fit the few
    decisions of its batch, each in its own direction.
    """
    steadiest = (inputs.mean(0).abs() / inputs.std(0)).argmax()
    factor = size / inputs[:, steadiest].mean().abs()
    block.get_parameter("post_attention_layernorm.weight")[steadiest] *= factor
    for name in ("mlp.gate_proj.weight", "mlp.up_proj.weight"):
        block.get_parameter(name)[:, steadiest] /= factor
