"""Generating a free reply, and reading the move from it."""

from collections.abc import Sequence
from typing import Any

from agents.formats.responses import ReplyReader
from agents.inference.decoder import Decoder
from agents.inference.models import Loaded
from agents.options import AgentOptions
from agents.policies.action_trie import sample
from agents.policies.prompted import PromptedPolicy, is_chat_model, stop_tokens
from agents.rollouts import Act
from tree_tasks.replies import parse_reply, through_first_call
from tree_tasks.rules import Episode, Move, Outcome


class GeneratingPolicy(PromptedPolicy):
    mode, prompts = "generate", ("tools", "plain")

    def __init__(self, name: str, loaded: Loaded, options: AgentOptions) -> None:
        super().__init__(name, loaded, options)
        self._ends = stop_tokens(loaded)
        if self.prompt != "compact" and not is_chat_model(loaded):
            self._ends.add(self._chat(3, "plain").turn_ends()[0])
        self._reader = ReplyReader(self._tokenizer, self.model.config, tools=self.prompt == "tools")

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"max_new_tokens": self._options.max_new_tokens}

    def begin(self, episodes: Sequence[Episode]) -> Act:
        return self.acting(episodes, 1, self._generate)

    def _generate(
        self, decoder: Decoder, prompts: dict[int, list[int]], episodes: Sequence[Episode]
    ) -> dict[int, Move]:
        sequences = {row: list(ids) for row, ids in prompts.items()}
        moves: dict[int, Move] = {}
        while writing := [row for row in sequences if row not in moves]:
            logits = decoder.logits(sequences, [int(row not in moves) for row in sequences])
            tokens = sample(
                logits, [episodes[row].stream.random() for row in writing], self._options.temperature
            )
            for row, token in zip(writing, tokens.tolist(), strict=True):
                episodes[row].reply_tokens += 1
                reply = [*sequences[row][len(prompts[row]) :], token]
                if move := self._finished(prompts[row], reply, episodes[row].task.k):
                    moves[row] = move
                else:
                    sequences[row].append(token)
            # A row whose episode is over only costs time from here on.
            for row in [
                row for row in writing if row in moves and moves[row].error and not episodes[row].lenient
            ]:
                del sequences[row]
        return moves

    def _finished(self, prompt: list[int], reply: list[int], k: int) -> Move | None:
        """The move, once the reply is complete or can go no further."""
        ended = reply[-1] in self._ends
        if self.prompt == "compact" and (call := through_first_call(self._tokenizer.decode(reply))):
            return parse_reply(call.strip(), k)
        out_of_tokens = len(reply) >= self._options.max_new_tokens
        if not (ended or out_of_tokens or len(prompt) + len(reply) >= self._context):
            return None
        decode = self._tokenizer.decode
        text, ending = (decode(reply[:-1]), decode(reply[-1:])) if ended else (decode(reply), None)
        move = self._reader.read(decode(prompt), text, ending, k)
        if move.error is Outcome.REPLY_CUT_OFF and not out_of_tokens:
            return Move(None, Outcome.CONTEXT_FULL, text)
        return move
