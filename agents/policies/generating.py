"""A prompted model that writes a free reply."""

from collections.abc import Sequence

from agents.decoding.decoder import Decoder
from agents.families.loading import Loaded
from agents.options import LOCAL_REPLY_TOKENS, AgentOptions
from agents.policies.prompted import PromptedPolicy, is_chat_model
from agents.policies.writing import Writer
from agents.rendering.base import Rendering
from agents.rendering.encoding import stop_tokens
from agents.rendering.responses import ReplyReader
from agents.rollouts import Act, Description
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import Move
from tree_tasks.text.faults import unless_our_limit


class GeneratingPolicy(PromptedPolicy):
    mode = "generate"
    prompts = ("tools", "plain")

    def __init__(self, name: str, loaded: Loaded, options: AgentOptions) -> None:
        super().__init__(name, loaded, options)
        ends = stop_tokens(self.model, self._tokenizer)
        chats = self.prompt != "compact"
        if chats and not is_chat_model(loaded):
            ends.add(self._template("plain").turn_ends()[0])
        reader = ReplyReader(self._tokenizer, self.model.config, tools=self.prompt == "tools")
        self._writer = Writer(
            self._tokenizer,
            reader,
            ends,
            options.max_new_tokens or LOCAL_REPLY_TOKENS,
            self._context,
            options.temperature,
            not chats,
        )

    def describe(self) -> Description:
        return super().describe() | {"max_new_tokens": self._options.max_new_tokens}

    def begin(self, episodes: Sequence[Episode]) -> Act:
        return self.acting(episodes, self._write)

    def _write(
        self, decoder: Decoder, renderings: dict[int, Rendering], episodes: Sequence[Episode]
    ) -> dict[int, Move]:
        prompts = {row: rendering.ids for row, rendering in renderings.items()}
        moves, _ = self._writer.write(decoder, prompts, episodes)
        return {
            row: unless_our_limit(move, users_limit=self._options.max_new_tokens)
            for row, move in moves.items()
        }
