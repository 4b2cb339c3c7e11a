"""Generating a free reply, and reading the move from it."""

import contextlib
from collections.abc import Sequence
from typing import Any

from agents.inference.decoder import Decoder
from agents.inference.models import Loaded
from agents.options import AgentOptions
from agents.policies.action_trie import sample
from agents.policies.prompted import PromptedPolicy
from agents.rollouts import Act
from tree_tasks.replies import move_from_call, parse_reply, through_first_call
from tree_tasks.rules import Episode, Move, Outcome


class GeneratingPolicy(PromptedPolicy):
    mode, prompts = "generate", ("tools", "plain")

    def __init__(self, name: str, loaded: Loaded, options: AgentOptions) -> None:
        super().__init__(name, loaded, options)
        ends = self.model.generation_config.eos_token_id
        self._ends = {self._tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        if self.prompt == "tools" and getattr(self._tokenizer, "response_template", None) is None:
            from trl.chat_template_utils import add_response_schema

            with contextlib.suppress(ValueError):  # TRL knows the response templates of some families.
                add_response_schema(self._tokenizer)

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
        text = self._tokenizer.decode(reply[:-1] if ended else reply)
        move = self._parse_with_template(prompt, reply, k)
        if move is None:
            # Some templates open the reasoning for the model; the parser has to know.
            opened = self._tokenizer.decode(prompt[-4:]).rstrip().endswith("<think>")
            move = parse_reply("<think>" * opened + text, k, cut_off=not ended)
        if move.error is Outcome.REPLY_CUT_OFF and not out_of_tokens:
            return Move(None, Outcome.CONTEXT_FULL, text)
        return move._replace(reply=text)

    def _parse_with_template(self, prompt: list[int], reply: list[int], k: int) -> Move | None:
        if getattr(self._tokenizer, "response_template", None) is None:
            return None
        decode = self._tokenizer.decode
        try:
            message = self._tokenizer.parse_response(decode(reply), prefix=decode(prompt))
            function = message["tool_calls"][0]["function"]
            move = move_from_call(function["name"], function.get("arguments"), k=k)
        except (ValueError, TypeError, LookupError, AttributeError):
            return None
        if move.error or "</think>" in str(message.get("content")):
            return None  # The fallback knows more spellings, and skips calls made while reasoning.
        return move._replace(content=message.get("content") or "")
