"""A language model that was not trained on the task, and so is told the rules."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, cast

import torch

from agents.decoding.caching import check_cache, decoder_class
from agents.decoding.decoder import Decoder, context_length
from agents.families.loading import Loaded
from agents.options import AgentOptions
from agents.policies.action_trie import check_linear_head
from agents.policies.constrained import ConstrainedPolicy
from agents.rendering.base import Format
from agents.rendering.chat import Chat
from agents.rendering.compact import CompactFormat
from agents.rendering.encoding import stop_tokens
from agents.rendering.text import TextFormat
from agents.rollouts import Act, Agent
from tree_tasks.errors import InputError, warn
from tree_tasks.game.episode import Episode, Move, Outcome
from tree_tasks.game.tasks import RAGGED, Task
from tree_tasks.interfaces import require_fixed
from tree_tasks.text.prompts import base_preamble, fallback_note

Choose = Callable[[Decoder, dict[int, list[int]], Sequence[Episode]], dict[int, Move]]


def is_chat_model(loaded: Loaded) -> bool:
    """Some base models ship a chat template, but do not stop where its turns end."""
    if not loaded.tokenizer.chat_template:
        return False
    chat = Chat(loaded.tokenizer, 3, plain=True)
    ends = [] if chat.problem() else chat.turn_ends()
    return not ends or not stop_tokens(loaded.model, loaded.tokenizer).isdisjoint(ends)


class PromptedPolicy(Agent):
    """`prompt` names the format: `tools` or `plain` for a chat model, and `compact` for a base model."""

    mode: str
    prompts: tuple[str, ...] = ()
    """The chat formats that this way of choosing can use, the better first."""
    chat_class: type[Chat] = Chat

    def __init__(self, name: str, loaded: Loaded, options: AgentOptions) -> None:
        self.name, self._options, self.batch_size = name, options, loaded.kind.batch_size
        self.model, self._tokenizer, self._identity = loaded
        check_cache(self.model)
        self._context, self._briefing = context_length(self.model), options.briefing()
        self.interface = self._briefing.interface
        self._format: Callable[..., Format] = cache(self._make_format)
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
        for key in options.chat_template_kwargs or ():
            if self.prompt != "compact" and key not in str(self._tokenizer.chat_template):
                warn(f"the chat template of {name} does not use {key}.")

    def describe(self) -> dict[str, Any]:
        acting = {"mode": self.mode, "prompt": self.prompt, "temperature": self._options.temperature}
        unused = (
            ("request_fields", "chat_template_kwargs") if self.prompt == "compact" else ("request_fields",)
        )
        settings = {key: value for key, value in self._options.prompt_settings().items() if key not in unused}
        return {**self._identity, **acting, **settings, "notes": self.notes}

    def first_prompt(self, episode: Episode) -> str:
        return str(self._tokenizer.decode(self.format_for([episode]).transcript(episode)()))

    def format_for(self, episodes: Sequence[Episode]) -> Format:
        kinds = {(each.task.k, each.lenient, type(each), each.task.shape == RAGGED) for each in episodes}
        if len(kinds) > 1:
            raise InputError("the episodes of one batch must have the same k, rules and environment.")
        return self._format(*kinds.pop())

    def _chat(self, k: int, prompt: str) -> Chat:
        arguments = self._options.chat_template_kwargs
        return self.chat_class(
            self._tokenizer, k, plain=prompt == "plain", briefing=self._briefing, arguments=arguments
        )

    def _choose_chat(self) -> str:
        for prompt in self.prompts:
            if not (reason := self._chat(3, prompt).problem()):
                return prompt
            self.notes.append(fallback_note(reason))
        raise InputError(f"the chat template of {self.name} {reason}, even in plain turns.")

    def _make_format(self, k: int, lenient: bool, environment: type[Episode], ragged: bool) -> Format:
        if self.prompt == "compact":
            preamble = base_preamble(k, lenient, self._briefing, environment, ragged)
            return TextFormat(self._tokenizer, k, self.interface, preamble)
        return self._chat(k, self.prompt)

    def acting(self, episodes: Sequence[Episode], reserve: Callable[[Episode], int], choose: Choose) -> Act:
        """Moves by `choose` wherever the prompt leaves `reserve(episode)` tokens of the context free."""
        decoder = decoder_class(self.model)(self.model)
        transcripts = list(map(self.format_for(episodes).transcript, episodes))

        @torch.no_grad()
        def act(live: list[int]) -> list[Move]:
            read = {row: transcripts[row]() for row in live}
            prompts = {
                row: ids for row, ids in read.items() if len(ids) + reserve(episodes[row]) <= self._context
            }
            for row, ids in prompts.items():
                episodes[row].prompt_tokens += len(ids)
            moves = choose(decoder, prompts, episodes) if prompts else {}
            return [moves.get(row, Move(None, Outcome.CONTEXT_FULL)) for row in live]

        return act


class PromptedConstrainedPolicy(PromptedPolicy):
    """Samples as a trained agent does, with the rules in front."""

    mode = "constrained"

    def __init__(self, name: str, loaded: Loaded, options: AgentOptions) -> None:
        super().__init__(name, loaded, options)
        check_linear_head(self.model)
        require_fixed(self.interface, 3, "mode constrained")

    def check(self, task: Task) -> None:
        if task.shape == RAGGED:
            raise InputError("mode constrained needs the same number of children everywhere; use likelihood.")

    def _make_format(self, k: int, lenient: bool, environment: type[Episode], ragged: bool) -> CompactFormat:
        preamble = base_preamble(k, lenient, self._briefing, environment)
        return CompactFormat(self._tokenizer, k, preamble=preamble, interface=self.interface)

    def begin(self, episodes: Sequence[Episode]) -> Act:
        compact = cast(CompactFormat, self.format_for(episodes))
        return ConstrainedPolicy(self.model, compact, temperature=self._options.temperature).begin(episodes)
