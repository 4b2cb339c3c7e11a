"""The policy that writes a reply freely, and reading the move out of it. PPO trains it in the chat format."""

import math
from contextlib import suppress
from typing import cast

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from agents.decoding.decoder import RowDecoder
from agents.options import LOCAL_REPLY_TOKENS
from agents.policies.action_trie import next_tokens
from agents.policies.base import Player, Policy, Recorder
from agents.rendering.base import Calls, Tokens
from agents.rendering.encoding import response_template, stop_tokens
from agents.rendering.text import ChatFormat
from agents.rollouts import Description
from tree_tasks import Episode, Move, Outcome
from tree_tasks.text.calls import RawCall, read_calls
from tree_tasks.text.replies import (
    THOUGHT_END,
    THOUGHT_START,
    excuse_default_limit,
    read_reply,
    through_first_call,
    without_reasoning,
)

OFF_TRIE = -1
"""The branch of a token in a reply that can no longer be canonical."""
CERTAIN = math.log(0.99)
"""The log-probability above which `decisions_only` takes a token of syntax for certain."""


class WritingPolicy(Policy):
    """Samples a reply from the whole vocabulary, with nothing forced or masked.

    In a trajectory every token is a choice, and its option is the token's id.
    """

    mode = "generate"

    def __post_init__(self) -> None:
        """Set up the policy, find its stop tokens, and make a reply reader that suits its format."""
        super().__post_init__()
        tokenizer, name = self.format.tokenizer, self.format.name
        self.ends = stop_tokens(self.model, tokenizer)
        self._is_base_model = name == "compact"
        self._reader = ReplyReader(
            tokenizer, self.model.config, tools=name in ("tools", "chat"), strict=name == "chat"
        )

    def describe(self) -> Description:
        """Return what results record about the policy, with its limit on a reply."""
        return super().describe() | {"max_new_tokens": self.max_new_tokens}

    def room_needed(self, calls: Calls) -> int:
        """Return the tokens that must be free: one or, for a base model, as many as the longest call has."""
        return super().room_needed(calls) if self._is_base_model else 1

    def choose(self, player: Player) -> dict[int, Move]:
        """Sample a reply to each of the player's prompts, token by token, and return the moves they make.

        The tokens are counted in the episode and go to any recorder. In the chat format, the reply also stays
        in the rendering as it was written, and is counted if it is canonical.
        """
        replies: dict[int, Tokens] = dict.fromkeys(player.prompts, ())
        sequences = dict(player.prompts)  # Rows that have moved stay, or the decoder would drop their cache.
        moves: dict[int, Move] = {}
        while rows := [row for row in sequences if row not in moves]:
            logits, slots = self._read_ahead(player, sequences, {row: replies[row] for row in rows})
            while rows := [row for row in rows if row not in moves and (row, replies[row]) in slots]:
                places = [slots[row, replies[row]] for row in rows]
                tokens = player.sample(rows, logits[places])
                if player.recorder:
                    self._record(player, replies, tokens, logits[places], player.decoder.states[places])
                for row, token in tokens.items():
                    episode = cast(Episode, player.episodes[row])
                    episode.reply_tokens += 1
                    replies[row] += (token,)
                    if move := self.read_move(player.prompts[row], list(replies[row]), episode):
                        moves[row] = excuse_default_limit(move, users_limit=self.max_new_tokens)
                        if move.error and not episode.lenient:  # Its game is over.
                            del sequences[row]
        if isinstance(self.format, ChatFormat):  # A trained agent goes on from the very tokens that it wrote.
            for row, reply in replies.items():
                episode = cast(Episode, player.episodes[row])
                if not (moves[row].then and episode.lenient):  # Several moves are shown as one call each.
                    player.renderings[row].wrote(self.format.ended(reply))
                is_canonical = self.format.matches_server and reply in player.calls[row]
                episode.canonical_replies = (episode.canonical_replies or 0) + is_canonical
        return moves

    def _read_ahead(
        self, player: Player, sequences: dict[int, list[int]], replies: dict[int, Tokens]
    ) -> tuple[Tensor, dict[tuple[int, Tokens], int]]:
        """Put each row's reply so far into `sequences`, with a guess of how it goes on, and run one pass.

        Return the logits, and the slot in them of each row and reply that the pass covers. A trained
        agent's replies are mostly canonical, so one pass serves for as many tokens as are then sampled as
        guessed. That changes no token. A `RowDecoder` would read its whole row again, and gets no guess.
        """
        can_guess = self.is_trained and not isinstance(player.decoder, RowDecoder)
        slots: dict[tuple[int, Tokens], int] = {}
        counts = dict.fromkeys(sequences, 0)
        for row, reply in replies.items():
            prompt = player.prompts[row]
            guess = likely_tokens(player.calls[row], reply) if can_guess else ()
            guessed = (reply + guess)[: self.context - len(prompt)]
            sequences[row] = [*prompt, *guessed]
            for length in range(len(reply), len(guessed) + 1):
                slots[row, guessed[:length]] = len(slots)
                counts[row] += 1
        return player.decoder.logits(sequences, list(counts.values())), slots

    def read_move(self, prompt: list[int], reply: list[int], episode: Episode) -> Move | None:
        """Return the move that a reply makes, or None if the reply is not complete and can go on.

        It is complete at a stop token, at the limit on replies, when the context is full or, for a base
        model, after its first call. A reply that the context cut off gives `CONTEXT_FULL`.
        """
        decode = self.format.tokenizer.decode
        if self._is_base_model:  # It would go on to invent results.
            interface, view = episode.interface, episode.view()
            if call := through_first_call(decode(reply), interface, view):
                return read_reply(call.strip(), interface, view)
        is_too_long = len(reply) >= (self.max_new_tokens or LOCAL_REPLY_TOKENS)
        if reply[-1] in self.ends:
            text, ending = decode(reply[:-1]), decode(reply[-1:])
        elif is_too_long or len(prompt) + len(reply) >= self.context:
            text, ending = decode(reply), None
        else:
            return None
        move = self._reader.read(decode(prompt), text, ending, episode)
        if move.error is Outcome.REPLY_CUT_OFF and not is_too_long:
            return Move(None, Outcome.CONTEXT_FULL, text)
        return move

    def _record(
        self,
        player: Player,
        replies: dict[int, Tokens],
        tokens: dict[int, int],
        logits: Tensor,
        states: Tensor,
    ) -> None:
        """Give the player's recorder each row's sampled token as a choice, with its scores and hidden state.

        With `decisions_only`, tokens of syntax that were all but certain are left out.
        """
        choices = []
        for row, token in tokens.items():
            options = next_tokens(player.calls[row]).get(replies[row])
            branch = self.table.number_of(options) if options else OFF_TRIE
            choices.append((row, [*player.prompts[row], *replies[row]], branch, token))
        *_, branches, chosen = zip(*choices, strict=True)
        scores = self._scores(logits, torch.tensor(branches), torch.tensor(chosen, device=logits.device))
        if self.decisions_only:
            is_certain = (scores[:, 0] > CERTAIN).tolist()
            kept = [
                slot
                for slot, (row, token) in enumerate(tokens.items())
                if not (is_certain[slot] and is_syntax(player.calls[row], replies[row], token))
            ]
            choices, scores, states = [choices[slot] for slot in kept], scores[kept], states[kept]
        cast(Recorder, player.recorder).add(choices, scores, states)

    def _scores(self, logits: Tensor, branches: Tensor, tokens: Tensor) -> Tensor:
        """Return each row's log-probability of its sampled token, and then those of its branch's options.

        They are taken at the policy's temperature. A trajectory keeps them in place of the whole vocabulary's
        logits.
        """
        log_probs = (logits / self.temperature).log_softmax(-1)
        return torch.cat([log_probs.gather(1, tokens[:, None]), self.table.options(log_probs, branches)], 1)

    def logits(self, states: Tensor, branches: Tensor, options: Tensor) -> Tensor:
        """Return the scores that sampling recorded for these choices, computed again from their states."""
        return self._scores(self.model.get_output_embeddings()(states).float(), branches, options)

    def log_probs(self, logits: Tensor, options: Tensor) -> tuple[Tensor, Tensor]:
        """Return each sampled token's log-probability, and those of its branch's options among themselves."""
        return logits[:, 0], logits[:, 1:].log_softmax(-1)

    def well_formed(self, logits: Tensor) -> Tensor:
        """Return the log-probability that each choice keeps to some call, as its branch's options do."""
        return logits[:, 1:].logsumexp(-1)


def is_syntax(calls: Calls, reply: Tokens, token: int) -> bool:
    """Return whether the token after `reply` is the only one that the calls allow, and follows no decision.

    The first token after the one that settles the call does not count as syntax. It is chosen on reading
    the whole move, so later decisions look back to its position.
    """
    following = next_tokens(calls)
    if list(following.get(reply, ())) != [token]:
        return False
    return following[reply][token] > 1 or following[reply[:-1]].total() == 1


def likely_tokens(calls: Calls, reply: Tokens) -> Tokens:
    """Return a guess of the tokens after `reply`, for as long as over half of the remaining calls agree.

    It never includes a call's last token, and is empty if no call begins with `reply`.
    """
    following = next_tokens(calls)
    guess = reply
    while options := following.get(guess):
        ((token, count),) = options.most_common(1)
        if 2 * count <= options.total() or (*guess, token) not in following:
            break
        guess += (token,)
    return guess[len(reply) :]


class ReplyReader:
    """Reads the move in a local model's reply: by its response template, and else by our own patterns.

    The template is used only if the model was offered `tools`. `strict` takes only what the template reads,
    as a server does.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        config: PreTrainedConfig | None,
        *,
        tools: bool,
        strict: bool = False,
    ) -> None:
        """With `tools`, find the model's response template, but drop one that takes prose for a call."""
        self._tokenizer = tokenizer
        self._strict = strict
        self._template = response_template(tokenizer, config) if tools else None
        if self._parse("", "Well, up() is wrong, down(1) too."):  # LFM2's takes a call after any comma.
            self._template = None

    def read(self, prompt: str, text: str, ending: str | None, episode: Episode) -> Move:
        """Return the move in the reply `text`, or one with an error if no call is outside its reasoning.

        The response template is tried first and then, unless it is `strict`, our own patterns. `ending` is
        the model's stop token, or None if the reply was cut off.
        """
        interface, view = episode.interface, episode.view()
        opened = THOUGHT_START.search(THOUGHT_END.split(prompt[-20:])[-1])  # Some prompts open a thought.
        whole = opened[0] + text if opened else text
        if ending is not None and (parsed := self._parse(prompt, text + ending)):
            calls, content = parsed
            move = read_calls(calls, interface, view)
            # A template may miss reasoning that was never opened, or never closed.
            prose = without_reasoning(content)
            is_outside_reasoning = prose == content or text.lstrip().startswith(content)
            if (self._strict or not move.error) and is_outside_reasoning and without_reasoning(whole).strip():
                return move._replace(reply=text, content=prose)
        searched = "" if self._strict and self._template else f"{whole}\n{ending or ''}"
        return read_reply(searched, interface, view, cut_off=ending is None)._replace(reply=text)

    def _parse(self, prompt: str, reply: str) -> tuple[list[RawCall], str] | None:
        """Return the calls that the response template finds in the reply, and the text beside them.

        Return None if there is no template, if it fails, or if it finds no call.
        """
        if self._template:
            with suppress(ValueError, TypeError, LookupError, AttributeError):
                message = self._tokenizer.parse_response(reply, self._template, prefix=prompt)
                functions = [call["function"] for call in message["tool_calls"]]
                calls: list[RawCall] = [(call.get("name"), call.get("arguments")) for call in functions]
                return (calls, str(message.get("content") or "")) if calls else None
        return None
