"""A language model that was not trained on the task, and so is told the rules."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from agents.formats import Format
from agents.formats.chat import ChatFormat
from agents.formats.compact import CompactFormat
from agents.formats.prompts import base_preamble, fallback_note
from agents.inference.decoder import Decoder, check_cache, context_length
from agents.inference.models import Loaded
from agents.options import AgentOptions
from agents.policies.action_trie import check_linear_head
from agents.policies.constrained import ConstrainedPolicy
from agents.rollouts import Act, Agent
from tree_tasks.errors import InputError
from tree_tasks.rules import Episode, Move, Outcome

Choose = Callable[[Decoder, dict[int, list[int]], Sequence[Episode]], dict[int, Move]]


class PromptedPolicy(Agent):
    """`prompt` names the format: `tools` or `plain` for a chat model, and `compact` for a base model."""

    mode: str
    prompts: tuple[str, ...]
    """The chat formats that this way of choosing can use, the better first."""

    def __init__(self, name: str, loaded: Loaded, options: AgentOptions) -> None:
        self.name, self._options, self.batch_size = name, options, loaded.kind.batch_size
        self.model, self._tokenizer, self._identity = loaded
        check_cache(self.model)
        self._context = context_length(self.model)
        self._format: Callable[..., Format] = cache(self._make_format)
        self.notes: list[str] = []
        self.prompt = self._choose_chat() if self._tokenizer.chat_template and self.prompts else "compact"

    def describe(self) -> dict[str, Any]:
        options = self._options
        acting = {"mode": self.mode, "prompt": self.prompt, "temperature": options.temperature}
        return {**self._identity, **acting, "examples": options.examples, "notes": self.notes}

    def format_for(self, episodes: Sequence[Episode]) -> Any:
        if len({(episode.task.k, type(episode)) for episode in episodes}) > 1:
            raise InputError("the episodes of one batch must have the same k and environment.")
        return self._format(episodes[0].task.k, episodes[0].lenient, type(episodes[0]))

    def _choose_chat(self) -> str:
        for prompt in self.prompts:
            if not (reason := ChatFormat(self._tokenizer, 3, plain=prompt == "plain").problem()):
                return prompt
            self.notes.append(fallback_note(reason))
        raise InputError(f"the chat template of {self.name} {reason}, even in plain turns.")

    def _make_format(self, k: int, lenient: bool, environment: type[Episode]) -> Format:
        examples = self._options.examples
        if self.prompt == "compact":
            return CompactFormat(
                self._tokenizer, k, preamble=base_preamble(k, lenient, examples, environment)
            )
        return ChatFormat(self._tokenizer, k, plain=self.prompt == "plain", examples=examples)

    def acting(self, episodes: Sequence[Episode], reserve: int, choose: Choose) -> Act:
        """Moves by `choose` wherever the prompt leaves `reserve` tokens of the context free."""
        decoder, transcripts = Decoder(self.model), list(map(self.format_for(episodes).transcript, episodes))

        @torch.no_grad()
        def act(live: list[int]) -> list[Move]:
            prompts = {row: ids for row in live if len(ids := transcripts[row]()) + reserve <= self._context}
            for row, ids in prompts.items():
                episodes[row].prompt_tokens += len(ids)
            moves = choose(decoder, prompts, episodes) if prompts else {}
            return [moves.get(row, Move(None, Outcome.CONTEXT_FULL)) for row in live]

        return act


class PromptedConstrainedPolicy(PromptedPolicy):
    """Samples as a trained agent does, with the rules in front."""

    mode, prompts = "constrained", ()

    def __init__(self, name: str, loaded: Loaded, options: AgentOptions) -> None:
        super().__init__(name, loaded, options)
        check_linear_head(self.model)

    def begin(self, episodes: Sequence[Episode]) -> Act:
        compact = self.format_for(episodes)
        return ConstrainedPolicy(self.model, compact, temperature=self._options.temperature).begin(episodes)
