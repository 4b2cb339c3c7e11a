"""Writing free replies in a batch, and reading the move from each."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from agents.decoding.decoder import Decoder
from agents.policies.action_trie import sample
from agents.rendering.responses import ReplyReader
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import Move, Outcome
from tree_tasks.text.replies import read_reply, through_first_call

Begun = list[tuple[int, list[int]]]
"""For each of some sampled tokens: its row, and that row's reply before it."""
Watch = Callable[[Begun, list[int], Tensor, Tensor], None]
"""Told after each pass of the tokens that it gave, with their logits and their hidden states."""
Guess = Callable[[int, list[int]], Sequence[int]]
"""How a row's reply is likely to go on. A pass reads the guess too, and so serves for each token of it that
is then sampled. That saves passes, and changes no token."""


@dataclass
class Writer:
    tokenizer: PreTrainedTokenizerBase
    reader: ReplyReader
    ends: Collection[int]
    max_new_tokens: int
    context: int
    temperature: float
    stops_at_call: bool = False
    """A base model would go on to invent results."""

    def write(
        self,
        decoder: Decoder,
        prompts: dict[int, list[int]],
        episodes: Sequence[Episode],
        watch: Watch | None = None,
        guess: Guess = lambda *_: (),
    ) -> tuple[dict[int, Move], dict[int, list[int]]]:
        """Each row's move, and the tokens of its reply."""
        sequences = dict(prompts)
        moves = dict[int, Move]()
        replies: dict[int, list[int]] = {row: [] for row in prompts}

        while writing := [row for row in sequences if row not in moves]:
            guesses = {row: guess(row, replies[row]) for row in writing}
            for row in writing:
                sequences[row] = [*prompts[row], *replies[row], *guesses[row]][: self.context]
            counts = [
                0 if row in moves else len(ids) - len(prompts[row]) - len(replies[row]) + 1
                for row, ids in sequences.items()
            ]
            logits = decoder.logits(sequences, counts)
            rows = dict(zip(sequences, counts, strict=True))
            draws = [draw for row, count in rows.items() for draw in episodes[row].stream.coming(count)]
            tokens = sample(logits, draws, self.temperature).tolist()
            begun: Begun = []
            used = []
            for (row, count), start in zip(rows.items(), accumulate([0, *counts]), strict=False):
                episode, reply = episodes[row], replies[row]
                for offset, token in enumerate(tokens[start : start + count]):
                    begun.append((row, list(reply)))
                    used.append(start + offset)
                    episode.stream.random()
                    episode.reply_tokens += 1
                    reply.append(token)
                    if move := self.move(prompts[row], reply, episode):
                        moves[row] = move
                        if move.error and not episode.lenient:  # Its row would only cost time.
                            del sequences[row]
                    if move or token not in guesses[row][offset : offset + 1]:
                        break
            if watch:
                watch(begun, [tokens[slot] for slot in used], logits[used], decoder.states[used])
        return moves, replies

    def move(self, prompt: list[int], reply: list[int], episode: Episode) -> Move | None:
        """The move, once the reply is complete or can go no further."""
        ended = reply[-1] in self.ends
        decode = self.tokenizer.decode
        if self.stops_at_call and (
            call := through_first_call(decode(reply), episode.interface, episode.view())
        ):
            return read_reply(call.strip(), episode.interface, episode.view())
        out_of_tokens = len(reply) >= self.max_new_tokens
        if not (ended or out_of_tokens or len(prompt) + len(reply) >= self.context):
            return None
        text, ending = (decode(reply[:-1]), decode(reply[-1:])) if ended else (decode(reply), None)
        move = self.reader.read(decode(prompt), text, ending, episode)
        if move.error is Outcome.REPLY_CUT_OFF and not out_of_tokens:
            return Move(None, Outcome.CONTEXT_FULL, text)
        return move
