"""Our episodes for TRL's stock `GRPOTrainer`, which brings FSDP and vLLM. It generates every turn."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from accelerate.utils import gather_object
from datasets import Dataset
from trl import GRPOTrainer

from agents.decoding.decoder import context_length
from agents.policies.writing import Writer
from agents.rendering.encoding import stop_tokens
from agents.rendering.responses import ReplyReader
from agents.rendering.tool_calls import ChatFormat
from training.rl.trl_seam import generate_turn
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import Move, Outcome
from tree_tasks.game.tasks import Task
from tree_tasks.interfaces import UPDOWN, Interface
from tree_tasks.sources.records import task_from_record, task_record


class Token(NamedTuple):
    id: int
    sampled: bool
    log_prob: float | None


def task_prompts(tasks: Iterable[Task]) -> Dataset:
    """TRL hands a rollout nothing but prompts, so each is a task's record. The model never reads it."""
    return Dataset.from_dict({"prompt": [json.dumps(task_record(task)) for task in tasks]})


def success(won: list[float], **_: object) -> list[float]:
    return won


def chat_rollouts(
    prompts: list[str],
    trainer: GRPOTrainer,
    environment: type[Episode] = Episode,
    interface: Interface = UPDOWN,
) -> dict[str, Any]:
    """A `rollout_func`: a game for each prompt, in the chat format. `max_completion_length` limits a turn."""
    model, tokenizer = trainer.model, trainer.processing_class
    episodes = [environment(task_from_record(json.loads(prompt))).default_to(interface) for prompt in prompts]
    chat = ChatFormat(tokenizer, stop_tokens(model, tokenizer))
    reader = ReplyReader(tokenizer, model.config, tools=True, strict=True)
    context = context_length(model)
    if trainer.use_vllm:
        context = min(context, trainer.args.vllm_max_model_length or context)
    longest = trainer.max_completion_length
    writer = Writer(tokenizer, reader, chat.ends, longest, context, trainer.temperature)
    renderings = list(map(chat.render, episodes))
    openings = [list(rendering.ids) for rendering in renderings]
    rows: list[list[Token]] = [[] for _ in episodes]
    live = list(range(len(episodes)))
    # Generation is collective, so a process whose games are over goes on with a prompt that it discards.
    while any(gather_object([bool(live)])):
        contexts = [openings[row] + [token.id for token in rows[row]] for row in live]
        replies, log_probs = generate_turn(trainer, contexts or openings[:1])
        for slot, row in enumerate(live):
            episode = episodes[row]
            reply = list(replies[slot])
            renderings[row].wrote(chat.ended(reply))
            episode.step(writer.move(contexts[slot], reply, episode) or Move(None, Outcome.REPLY_CUT_OFF))
            scores = log_probs[slot] if log_probs else [None] * len(reply)
            rows[row] += [Token(token, True, score) for token, score in zip(reply, scores, strict=True)]
            result = [] if episode.outcome else renderings[row].ids[len(contexts[slot]) + len(reply) :]
            if result and len(contexts[slot]) + len(reply) + len(result) + longest > context:
                episode.step(Move(None, Outcome.CONTEXT_FULL))
            else:
                rows[row] += [Token(token, False, 0.0) for token in result]
        live = [row for row in live if episodes[row].outcome is None]
    return {
        "prompt_ids": openings,
        "completion_ids": [[token.id for token in row] for row in rows],
        "env_mask": [[int(token.sampled) for token in row] for row in rows],
        "logprobs": [[token.log_prob for token in row] for row in rows] if trainer.use_vllm else None,
        "won": [episode.reward for episode in episodes],
        "episode": episodes,
    }
