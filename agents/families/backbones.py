"""All that differs between a stock model, the small model and the paper's, when they play or train.

Every shortcut here gives what a plain forward pass gives, up to rounding, and a test holds it to that.
"""

import re

from jaxtyping import Float
from torch import Tensor
from transformers import PreTrainedModel

from agents.decoding.decoder import Decoder, check_cache, decoder_class
from agents.decoding.passes import blocks_of, chosen_states, modules_after_blocks
from agents.families import fast_path
from agents.families.config import PAPER, SMALL, AgentConfig, family_of_agent
from agents.trajectory import Contexts

Shortcut = fast_path.FastDecoder | fast_path.WindowDecoder


class Backbone:
    """How a model decodes, runs in the loss and is frozen. This class serves any causal language model."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.family = family_of_agent(AgentConfig.of(model))

    def check(self) -> None:
        """Find and remember a cached decoder that gives the model's true logits, or raise `InputError`."""
        check_cache(self.model)

    def decoder(self) -> Decoder:
        """Return a new cached decoder that suits the model."""
        return decoder_class(self.model)(self.model)

    def shortcut(self, rows: int, *, limited_memory: bool) -> Shortcut | None:
        """Return None, since a stock model has no faster decoder for a batch of that many rows.

        One that a subclass returns skips any hook on the model.
        """
        return None

    def states(self, batch: Contexts) -> Float[Tensor, "choice width"]:
        """Return the final hidden state behind each choice, with gradients."""
        return chosen_states(self.model, batch, one_pass=self.family.from_scratch)

    def freeze(self, train_layers: int | None = None, train_embeddings: bool = False) -> None:
        """Freeze all but the top `train_layers` blocks and the final norm or, if that is None, no block.

        The embeddings and the output layer train only with `train_embeddings`, but the output layer always
        does in a model with one token a word.
        """
        model = self.model
        if train_layers:
            model.requires_grad_(False)
            for module in (*blocks_of(model)[-train_layers:], *modules_after_blocks(model)):
                module.requires_grad_(True)
        head_is_new = not self.family.reads_text
        model.get_input_embeddings().requires_grad_(train_embeddings)
        model.get_output_embeddings().requires_grad_(train_embeddings or head_is_new)

    def matching_weights(self) -> list[Tensor]:
        """Return the weights that decide where heads look, which training slows. A stock model lists none."""
        return []

    def matching_parts(self) -> list[Tensor]:
        """Return views of slowed weights that cannot have a parameter group. A stock model has none."""
        return []


class SmallBackbone(Backbone):
    """The small model, a GPT-Neo or GPT-2. It runs by `fast_path` wherever that applies."""

    def check(self) -> None:
        """Skip the cache check, since this model's layout is our own."""

    def shortcut(self, rows: int, *, limited_memory: bool) -> Shortcut | None:
        """Return the fast path's decoder for that memory, unless the model has another layout or a hook."""
        if not fast_path.applies_to(self.model):
            return None
        if not limited_memory:
            return fast_path.FastDecoder(self.model, rows)
        return (
            None if fast_path.has_positions(self.model.transformer) else fast_path.WindowDecoder(self.model)
        )

    def states(self, batch: Contexts) -> Float[Tensor, "choice width"]:
        """Return the final hidden state behind each choice, by the fast path if it applies."""
        if self.model.is_activation_checkpointing or not fast_path.applies_to(self.model):
            return super().states(batch)
        return fast_path.hidden_states(self.model, batch.input_ids, batch.positions, batch.choice_mask)

    def freeze(self, train_layers: int | None = None, train_embeddings: bool = False) -> None:
        """Freeze the token embeddings, and the positions unless they are learned. Ignore both arguments."""
        config, trunk = self.model.config, self.model.transformer
        trunk.wte.requires_grad_(False)
        trunk.wpe.requires_grad_(getattr(config, "learned_positions", config.model_type == "gpt2"))

    def matching_weights(self) -> list[Tensor]:
        """Return the weights of the first block, and the later blocks' first norms, queries and keys."""
        pattern = re.compile(r"\.h\.0\.|\.h\.\d+\.(ln_1|attn\.attention\.[qk]_proj)")
        return [weight for name, weight in self.model.named_parameters() if pattern.search(name)]

    def matching_parts(self) -> list[Tensor]:
        """Return GPT-2's queries and keys, which share a matrix with its values, and any learned positions.

        The positions cannot move to another group, since stored checkpoints fix the optimizer's groups.
        """
        trunk = self.model.transformer
        fused = [block.attn.c_attn for block in trunk.h[1:] if hasattr(block.attn, "c_attn")]
        parts = [weight.data[..., : 2 * linear.nx] for linear in fused for weight in linear.parameters()]
        return [*parts, trunk.wpe.weight.data] if trunk.wpe.weight.requires_grad else parts


class PaperBackbone(Backbone):
    """The paper's model of two heads."""

    def freeze(self, train_layers: int | None = None, train_embeddings: bool = False) -> None:
        """Freeze nothing: it has no embeddings, and all four matrices train."""

    def matching_weights(self) -> list[Tensor]:
        """Return B, the matrix by which the history head matches nodes."""
        return [self.model.matrices()["B"]]


def backbone_of(model: PreTrainedModel) -> Backbone:
    """Return a new `SmallBackbone` or `PaperBackbone` for a model of that family, or else a `Backbone`."""
    backbones = {SMALL: SmallBackbone, PAPER: PaperBackbone}
    return backbones.get(family_of_agent(AgentConfig.of(model)), Backbone)(model)
