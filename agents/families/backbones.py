"""All that differs between a stock model, the small model and the paper's, when they play or train.

Every shortcut here gives what a plain forward pass gives, up to rounding, and a test holds it to that.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Protocol

from jaxtyping import Float
from torch import Tensor
from transformers import PreTrainedModel

from agents.decoding import llama
from agents.decoding.decoder import Decoder, Sequences, check_cache, decoder_class
from agents.decoding.frozen import FrozenStates
from agents.decoding.passes import blocks_of, chosen_states, frozen_blocks, modules_after_blocks
from agents.families import fast_path
from agents.families.config import AgentConfig, family_of_agent
from agents.families.family import CHAT, PAPER, SMALL
from agents.families.paper import PaperDecoder
from agents.trajectory import Batch, Trajectory


class Shortcut(Protocol):
    """A faster `Decoder.hidden`, for as long as it `can_run`."""

    def can_run(self, sequences: Sequences) -> bool: ...

    def hidden(self, sequences: Sequences) -> Float[Tensor, "row width"]: ...


class Backbone:
    """Any causal language model of `transformers`."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.family = family_of_agent(AgentConfig.of(model))
        self._frozen = FrozenStates()

    def check(self) -> None:
        """Refuse a model that cached decoding would get wrong."""
        check_cache(self.model)

    def decoder(self) -> Decoder:
        return decoder_class(self.model)(self.model)

    def shortcut(self, rows: int) -> Shortcut | None:
        return None

    @contextmanager
    def sampling_to_train(
        self, trajectories: Sequence[Trajectory], *, decisions_only: bool = False
    ) -> Iterator[Decoder]:
        """A decoder with which to fill `trajectories`. It saves `states` work on them later."""
        block = frozen_blocks(self.model)
        decoder = decoder_class(self.model)(self.model)
        with self._frozen.keeping(self.model, block, decoder, trajectories) if block else nullcontext():
            yield decoder

    def states(self, batch: Batch) -> Float[Tensor, "choice width"]:
        """The final hidden state behind each choice, with gradients."""
        return chosen_states(self.model, batch, self._frozen.of(batch), one_pass=self.family.tiny)

    def freeze(self, train_layers: int | None = None, train_embeddings: bool = False) -> None:
        """Choose the weights that train. Loading a model forgets this."""
        model = self.model
        if train_layers:
            model.requires_grad_(False)
            for module in (*blocks_of(model)[-train_layers:], *modules_after_blocks(model)):
                module.requires_grad_(True)
        head_is_new = not self.family.reads_text
        model.get_input_embeddings().requires_grad_(train_embeddings)
        model.get_output_embeddings().requires_grad_(train_embeddings or head_is_new)

    def matching_weights(self) -> list[Tensor]:
        """Those that decide where the heads look. They train slowly, or short episodes would blur them."""
        return []

    def matching_parts(self) -> list[Tensor]:
        """What else decides that, but cannot have a parameter group of its own."""
        return []


class SmallBackbone(Backbone):
    """Our GPT-Neo or GPT-2. A model with a hook or a replaced part takes the stock path."""

    def check(self) -> None:
        """We built it."""

    def shortcut(self, rows: int) -> Shortcut | None:
        return fast_path.FastDecoder(self.model, rows) if fast_path.applies_to(self.model) else None

    def states(self, batch: Batch) -> Float[Tensor, "choice width"]:
        if self.model.is_activation_checkpointing or not fast_path.applies_to(self.model):
            return super().states(batch)
        return fast_path.hidden_states(self.model, batch.input_ids, batch.positions, batch.choice_mask)

    def freeze(self, train_layers: int | None = None, train_embeddings: bool = False) -> None:
        """Token embeddings never train, nor do GPT-Neo's zero positions."""
        config, trunk = self.model.config, self.model.transformer
        trunk.wte.requires_grad_(False)
        trunk.wpe.requires_grad_(getattr(config, "learned_positions", config.model_type == "gpt2"))

    def matching_weights(self) -> list[Tensor]:
        pattern = re.compile(r"\.h\.0\.|\.h\.\d+\.(ln_1|attn\.attention\.[qk]_proj)")
        return [weight for name, weight in self.model.named_parameters() if pattern.search(name)]

    def matching_parts(self) -> list[Tensor]:
        """GPT-2's queries and keys share a matrix with its values. Checkpoints fix the group of positions."""
        trunk = self.model.transformer
        fused = [block.attn.c_attn for block in trunk.h[1:] if hasattr(block.attn, "c_attn")]
        parts = [weight.data[..., : 2 * each.nx] for each in fused for weight in each.parameters()]
        return [*parts, trunk.wpe.weight.data] if trunk.wpe.weight.requires_grad else parts


class ChatBackbone(Backbone):
    """A plain Llama on a CPU has a decoder of its own."""

    def decoder(self) -> Decoder:
        return llama.LlamaDecoder(self.model) if llama.applies_to(self.model) else super().decoder()

    @contextmanager
    def sampling_to_train(
        self, trajectories: Sequence[Trajectory], *, decisions_only: bool = False
    ) -> Iterator[Decoder]:
        if not llama.applies_to(self.model):
            with super().sampling_to_train(trajectories) as stock:
                yield stock
            return
        decoder = llama.LlamaDecoder(self.model)
        decoder.recorded_block = frozen_blocks(self.model)
        yield decoder
        if decoder.recorded_block:
            self._frozen.keep(trajectories, map(decoder.block_inputs, range(len(trajectories))))


class PaperBackbone(Backbone):
    def shortcut(self, rows: int) -> Shortcut:
        return PaperDecoder(self.model)

    def freeze(self, train_layers: int | None = None, train_embeddings: bool = False) -> None:
        """It has no embeddings, and all four matrices train."""

    def matching_weights(self) -> list[Tensor]:
        return [self.model.matrices()["B"]]


def backbone_of(model: PreTrainedModel) -> Backbone:
    backbones = {SMALL: SmallBackbone, PAPER: PaperBackbone, CHAT: ChatBackbone}
    return backbones.get(family_of_agent(AgentConfig.of(model)), Backbone)(model)
