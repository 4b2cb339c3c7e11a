"""A prompted model that writes a free reply."""

from collections.abc import Sequence
from typing import Any

from agents.families.loading import Loaded
from agents.options import AgentOptions
from agents.policies.prompted import PromptedPolicy, is_chat_model
from agents.policies.writing import Writer
from agents.rendering.encoding import stop_tokens
from agents.rendering.responses import ReplyReader
from agents.rollouts import Act
from tree_tasks.game.episode import Episode


class GeneratingPolicy(PromptedPolicy):
    mode, prompts = "generate", ("tools", "plain")

    def __init__(self, name: str, loaded: Loaded, options: AgentOptions) -> None:
        super().__init__(name, loaded, options)
        ends, chats = stop_tokens(self.model, self._tokenizer), self.prompt != "compact"
        if chats and not is_chat_model(loaded):
            ends.add(self._chat(3, "plain").turn_ends()[0])
        reader = ReplyReader(self._tokenizer, self.model.config, self.interface, tools=self.prompt == "tools")
        self._writer = Writer(
            self._tokenizer,
            reader,
            ends,
            options.max_new_tokens,
            self._context,
            options.temperature,
            not chats,
        )

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"max_new_tokens": self._options.max_new_tokens}

    def begin(self, episodes: Sequence[Episode]) -> Act:
        return self.acting(episodes, lambda _: 1, lambda *turn: self._writer.write(*turn)[0])
