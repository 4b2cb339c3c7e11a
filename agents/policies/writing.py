"""Writing free replies in a batch, and reading the move from each."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate, count

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from agents.decoding.decoder import Decoder
from agents.policies.action_trie import sample
from agents.rendering.responses import ReplyReader
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import Move, Outcome
from tree_tasks.text.replies import read_reply, through_first_call

Watch = Callable[[dict[int, list[int]], list[int], Tensor, Tensor], None]
"""Told of each sampling: the rows' replies so far, their next tokens, the logits and the hidden states."""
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
            starts = dict(zip(sequences, accumulate([0, *counts]), strict=False))
            for offset in count():
                slots = [starts[row] + offset for row in writing]
                draws = [episodes[row].stream.random() for row in writing]
                tokens = sample(logits[slots], draws, self.temperature).tolist()
                if watch:
                    watch(
                        {row: replies[row] for row in writing}, tokens, logits[slots], decoder.states[slots]
                    )
                for row, token in zip(writing, tokens, strict=True):
                    episodes[row].reply_tokens += 1
                    replies[row].append(token)
                    if move := self.move(prompts[row], replies[row], episodes[row]):
                        moves[row] = move
                        if move.error and not episodes[row].lenient:  # Its row would only cost time.
                            del sequences[row]
                writing = [
                    row
                    for row in writing
                    if row not in moves and replies[row][-1] in guesses[row][offset : offset + 1]
                ]
                if not writing:
                    break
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
