"""The warm-up's last step: it leaves each cue connected to each gate, through a neuron that is switched off.

Such a neuron fires where its gate's fact holds, and adds its cue times a weight. That weight starts at
zero, so reward alone decides which cue is given when, and with which sign. Without these neurons, PPO
would have to find the cues among millions of weights.
"""

from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import PreTrainedModel

from agents.decoding.decoder import plain_states
from agents.decoding.layers import blocks_of
from training.pretrain.aids import FIRING, Aids
from training.pretrain.walks import Cues, Gates, Lesson

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
"""Their MLPs have gates, and these names for their parts. Other families get no switches."""
SWITCH_STEP, BIAS_STEP = 0.1, 0.004
"""How far the steps on one rollout can move a cue's strength, and the input of any other neuron."""
LOWEST_RATE = 1e-5


@torch.no_grad()
def add_switches(model: PreTrainedModel, aids: Aids, samples: Iterable[Lesson], rate: float) -> None:
    """They replace the least active neurons of the aids' block. `rate` is PPO's, summed over a rollout."""
    if model.config.model_type not in FAMILIES:
        return
    block = blocks_of(model)[aids.level]
    mlp = block.mlp
    inputs, activity, outputs = _in_replies(model, block, samples)
    gates, cues = aids.gate_weights(), aids.cues
    effects = activity.square().mean(0).sqrt() * mlp.down_proj.weight.norm(dim=0)
    neurons = effects.argsort()[: len(gates) * len(cues)]
    scale = SWITCH_STEP * outputs.square().mean().sqrt() / (FIRING * BIAS_STEP)
    mlp.gate_proj.weight[neurons] = gates.repeat_interleave(len(cues), 0)
    mlp.up_proj.weight[neurons] = 0.0
    mlp.down_proj.weight[:, neurons] = scale * cues.repeat(len(gates), 1).T
    _enlarge_steadiest_input(block, inputs, BIAS_STEP / max(rate, LOWEST_RATE))


@torch.no_grad()
def turn_off_switches(model: PreTrainedModel, train_layers: int) -> None:
    """Of a trained agent. Their weights began at zero, and are still far smaller than any other neuron's."""
    weights = blocks_of(model)[-train_layers].get_parameter("mlp.up_proj.weight")
    weights[weights.norm(dim=1).argsort()[: len(Gates._fields) * len(Cues._fields)]] = 0.0


def _in_replies(model: PreTrainedModel, block: nn.Module, samples: Iterable[Lesson]) -> list[Tensor]:
    """The inputs of the block's MLP, its neurons' activity, and the block's outputs."""
    inputs, activity, outputs = (list[Tensor]() for _ in range(3))
    in_reply = list[bool]()
    with (
        block.get_submodule("mlp").register_forward_pre_hook(lambda _, given: inputs.append(given[0][0])),
        block.get_submodule("mlp.down_proj").register_forward_pre_hook(
            lambda _, given: activity.append(given[0][0])
        ),
        block.register_forward_hook(lambda _, __, states: outputs.append(states[0])),
    ):
        for taught in samples:
            plain_states(model, torch.tensor([taught.ids], device=model.device))
            positions = {target.position for target in taught.targets}
            in_reply += [position in positions for position in range(len(taught.ids))]
    return [torch.cat(each)[in_reply] for each in (inputs, activity, outputs)]


def _enlarge_steadiest_input(block: nn.Module, inputs: Float[Tensor, "token width"], size: float) -> None:
    """The block's output stays the same. That input then serves as a bias, and rules a switch's steps.

    Otherwise each step would fit the few decisions of its batch, each in its own direction.
    """
    steadiest = (inputs.mean(0).abs() / inputs.std(0)).argmax()
    factor = size / inputs[:, steadiest].mean().abs()
    block.get_parameter("post_attention_layernorm.weight")[steadiest] *= factor
    for name in ("mlp.gate_proj.weight", "mlp.up_proj.weight"):
        block.get_parameter(name)[:, steadiest] /= factor
