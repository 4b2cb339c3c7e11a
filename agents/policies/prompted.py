"""Any causal language model as an agent: generating a reply, or choosing an action by likelihood."""

import contextlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from jinja2 import TemplateError

from agents.formats.compact import CompactFormat, Transcript
from agents.formats.prompts import base_preamble, conversation, dropped_parts, fallback_note
from agents.inference.decoder import Decoder, Sequences, check_cache, context_length
from agents.inference.models import Loaded
from agents.options import AgentOptions
from agents.policies.action_trie import check_linear_head, sample
from agents.policies.constrained import ConstrainedPolicy
from agents.rollouts import Act, Agent
from tree_tasks.errors import InputError, first_line
from tree_tasks.replies import move_from_call, parse_reply, through_first_call
from tree_tasks.rules import Episode, Move, Outcome
from tree_tasks.text import Message, action_text, tool_schemas

_REJECTED = (TemplateError, TypeError, ValueError)


class LanguageModelAgent(Agent):
    """`prompt` is `tools` or `plain` for a chat model, and `compact` for a base model."""

    batch_size = 32

    def __init__(self, name: str, loaded: Loaded, options: AgentOptions) -> None:
        self.name, self._options = name, options
        self._model, self._tokenizer, self._identity = loaded
        check_cache(self._model)
        if options.mode == "constrained":
            check_linear_head(self._model)
        chat = self._tokenizer.chat_template is not None and options.mode != "constrained"
        self.mode = ("generate" if chat else "likelihood") if options.mode == "auto" else options.mode
        self.notes: list[str] = []
        self.prompt = self._choose_chat_style() if chat else "compact"
        self._compact = cache(self._compact_format)
        self._context = context_length(self._model)
        ends = self._model.generation_config.eos_token_id
        self._ends = {self._tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        if self.prompt == "tools" and getattr(self._tokenizer, "response_template", None) is None:
            from trl.chat_template_utils import add_response_schema

            with contextlib.suppress(ValueError):  # TRL knows the response templates of some families.
                add_response_schema(self._tokenizer)

    def describe(self) -> dict[str, Any]:
        options = self._options
        limit = {"max_new_tokens": options.max_new_tokens} if self.mode == "generate" else {}
        acting = {
            "mode": self.mode,
            "prompt": self.prompt,
            "temperature": options.temperature,
            "examples": options.examples,
        }
        return {**self._identity, **acting, **limit, "notes": self.notes}

    def begin(self, episodes: Sequence[Episode]) -> Act:
        if len({episode.task.k for episode in episodes}) > 1:
            raise InputError("the episodes of one batch must have the same k.")
        if self.mode == "constrained":
            compact = self._compact(episodes[0].task.k, episodes[0].lenient)
            return ConstrainedPolicy(self._model, compact, temperature=self._options.temperature).begin(
                episodes
            )
        decoder = Decoder(self._model)
        prompters = [self._prompter(episode) for episode in episodes]
        actions = self._action_tokens(episodes[0])
        room = self._context - (1 if self.mode == "generate" else max(map(len, actions)))

        @torch.no_grad()
        def act(live: list[int]) -> list[Move]:
            prompts = {row: ids for row in live if len(ids := prompters[row]()) <= room}
            for row, ids in prompts.items():
                episodes[row].prompt_tokens += len(ids)
            moves: dict[int, Move] = {}
            if prompts and self.mode == "generate":
                moves = self._generate(decoder, prompts, episodes)
            elif prompts:
                scores = action_log_likelihoods(decoder, prompts, actions)
                chosen = sample(
                    scores, [episodes[row].stream.random() for row in prompts], self._options.temperature
                )
                for row, action in zip(prompts, chosen.tolist(), strict=True):
                    moves[row] = Move(action)
                    episodes[row].reply_tokens += len(actions[action])
            return [moves.get(row, Move(None, Outcome.CONTEXT_FULL)) for row in live]

        return act

    def _render(self, messages: list[Message], k: int, *, plain: bool) -> list[int]:
        tools = None if plain else tool_schemas(k)
        text = self._tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, tokenize=False
        )
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids

    def _choose_chat_style(self) -> str:
        def problem(plain: bool) -> str | None:
            try:
                dropped = dropped_parts(
                    lambda messages: len(self._render(messages, 3, plain=plain)), plain=plain
                )
            except _REJECTED as error:
                return f"rejects the chat ({first_line(error)})"
            return f"drops the {' and '.join(dropped)}" if dropped else None

        if self.mode == "generate":
            if (reason := problem(plain=False)) is None:
                return "tools"
            self.notes.append(fallback_note(reason))
        if reason := problem(plain=True):
            raise InputError(f"the chat template of {self.name} {reason}, even in plain turns.")
        return "plain"

    def _compact_format(self, k: int, lenient: bool) -> CompactFormat:
        return CompactFormat(self._tokenizer, k, preamble=base_preamble(k, lenient, self._options.examples))

    def _prompter(self, episode: Episode) -> Callable[[], list[int]]:
        if self.prompt == "compact":
            return Transcript(self._compact(episode.task.k, episode.lenient), episode).ids
        plain, examples = self.prompt == "plain", self._options.examples
        return lambda: self._render(
            conversation(episode, plain=plain, examples=examples), episode.task.k, plain=plain
        )

    def _action_tokens(self, episode: Episode) -> list[tuple[int, ...]]:
        k = episode.task.k
        if self.prompt == "compact":
            return self._compact(k, episode.lenient).actions
        return [tuple(self._tokenizer.encode(action_text(a), add_special_tokens=False)) for a in range(k + 1)]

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


def action_log_likelihoods(
    decoder: Decoder, prompts: Sequences, actions: Sequence[tuple[int, ...]]
) -> torch.Tensor:
    """The log-probability of each whole action after each prompt. Shared stems are run once."""
    stems: dict[tuple[int, ...], int] = {}
    passes = []
    for tokens in actions:  # `up()` first: the stem of the downs then stays cached for the next turn.
        if new := [tokens[:length] for length in range(len(tokens)) if tokens[:length] not in stems]:
            stems |= {stem: len(stems) + index for index, stem in enumerate(new)}
            passes.append(({row: [*prompt, *tokens[:-1]] for row, prompt in prompts.items()}, len(new)))
    *first, (sequences, count) = passes
    logits = decoder.logits(sequences, [count] * len(prompts), [decoder.hidden(*each) for each in first])
    spelled = sorted({token for tokens in actions for token in tokens})
    log_probs = (logits[:, spelled] - logits.logsumexp(-1, keepdim=True)).cpu()
    parts = log_probs.split([size * len(prompts) for _, size in passes])
    table = torch.cat([part.unflatten(0, (len(prompts), -1)) for part in parts], dim=1)
    scores = [
        table[
            :, [stems[tokens[:length]] for length in range(len(tokens))], [spelled.index(t) for t in tokens]
        ].sum(1)
        for tokens in actions
    ]
    return torch.stack(scores, dim=1)
