"""A language model that was not trained on the task, and so is told the rules."""

from collections.abc import Callable, Sequence

import torch

from agents.decoding.caching import check_cache, decoder_class
from agents.decoding.decoder import Decoder, context_length
from agents.families.loading import Loaded
from agents.options import AgentOptions
from agents.policies.action_trie import check_linear_head
from agents.policies.constrained import ConstrainedPolicy
from agents.rendering.base import Format, Rendering
from agents.rendering.chat import Chat
from agents.rendering.chat_template import ChatTemplate
from agents.rendering.compact import CompactFormat
from agents.rendering.encoding import stop_tokens
from agents.rendering.text import TextFormat
from agents.rollouts import Act, Agent, Description
from tree_tasks.errors import InputError, warn
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import Move, Outcome
from tree_tasks.interfaces.loading import load_interface
from tree_tasks.text.prompts import fallback_note

Choose = Callable[[Decoder, dict[int, Rendering], Sequence[Episode]], dict[int, Move]]


def is_chat_model(loaded: Loaded) -> bool:
    """Some base models ship a chat template, but do not stop where its turns end."""
    if not loaded.tokenizer.chat_template:
        return False
    chat = ChatTemplate(loaded.tokenizer, plain=True)
    ends = [] if chat.problem() else chat.turn_ends()
    return not ends or not stop_tokens(loaded.model, loaded.tokenizer).isdisjoint(ends)


class PromptedPolicy(Agent):
    """`prompt` names the format: `tools` or `plain` for a chat model, and `compact` for a base model."""

    mode: str
    prompts: tuple[str, ...] = ()
    """The chat formats that this way of choosing can use, the better first."""
    chat_class: type[Chat] = Chat

    def __init__(self, name: str, loaded: Loaded, options: AgentOptions) -> None:
        self.name = name
        self._options = options
        self.batch_size = loaded.family.batch_size
        self.model, self._tokenizer, self._identity = loaded
        check_cache(self.model)
        self._context = context_length(self.model)
        self._briefing = options.briefing()
        self.interface = load_interface(options.interface)
        self.notes: list[str] = []
        self.prompt = "compact"
        if self._tokenizer.chat_template and self.prompts:
            if options.mode == "generate" or is_chat_model(loaded):
                self.prompt = self._choose_chat()
            else:
                self.notes.append(
                    "It does not stop where its chat template ends a turn, so it plays as a base model. "
                    "Mode generate uses the template."
                )
        self.format = self._make_format()
        for key in options.chat_template_kwargs or ():
            if self.prompt != "compact" and key not in str(self._tokenizer.chat_template):
                warn(f"the chat template of {name} does not use {key}.")

    def describe(self) -> Description:
        acting = {"mode": self.mode, "prompt": self.prompt, "temperature": self._options.temperature}
        unused = (
            ("request_fields", "chat_template_kwargs") if self.prompt == "compact" else ("request_fields",)
        )
        settings = {key: value for key, value in self._options.prompt_settings().items() if key not in unused}
        return {**self._identity, **acting, **settings, "notes": self.notes}

    def first_prompt(self, episode: Episode) -> str:
        return str(self._tokenizer.decode(self.format.render(episode.default_to(self.interface)).ids))

    def _template(self, prompt: str) -> ChatTemplate:
        return ChatTemplate(
            self._tokenizer, plain=prompt == "plain", arguments=self._options.chat_template_kwargs
        )

    def _choose_chat(self) -> str:
        for prompt in self.prompts:
            if not (reason := self._template(prompt).problem(self.interface)):
                return prompt
            self.notes.append(fallback_note(reason))
        raise InputError(f"the chat template of {self.name} {reason}, even in plain turns.")

    def _make_format(self) -> Format:
        if self.prompt == "compact":
            return TextFormat(self._tokenizer, self._briefing)
        return self.chat_class(self._template(self.prompt), self._briefing)

    def acting(self, episodes: Sequence[Episode], choose: Choose) -> Act:
        """Moves by `choose` wherever the context has room for the longest call, or else for one token."""
        decoder = decoder_class(self.model)(self.model)
        renderings = list(map(self.format.render, episodes))

        def fits(rendering: Rendering) -> bool:
            return len(rendering.ids) + max(map(len, rendering.calls), default=1) <= self._context

        @torch.no_grad()
        def act(live: list[int]) -> list[Move]:
            fitting = {row: renderings[row] for row in live if fits(renderings[row])}
            for row, rendering in fitting.items():
                episodes[row].prompt_tokens += len(rendering.ids)
            moves = choose(decoder, fitting, episodes) if fitting else {}
            return [moves.get(row, Move(None, Outcome.CONTEXT_FULL)) for row in live]

        return act


class PromptedConstrainedPolicy(PromptedPolicy):
    """Samples as a trained agent does, with the rules in front."""

    mode = "constrained"
    format: CompactFormat

    def _make_format(self) -> CompactFormat:
        check_linear_head(self.model)
        return CompactFormat(self._tokenizer, self._briefing)

    def begin(self, episodes: Sequence[Episode]) -> Act:
        return ConstrainedPolicy(self.model, self.format, temperature=self._options.temperature).begin(
            episodes
        )
