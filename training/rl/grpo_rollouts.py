"""Our episodes for TRL's stock `GRPOTrainer`, which brings FSDP and vLLM. It generates every turn."""

import json
from collections.abc import Iterable

from accelerate.utils import gather_object
from datasets import Dataset
from trl import GRPOTrainer

from agents.policies.writing import WritingPolicy
from agents.rendering.encoding import stop_tokens
from agents.rendering.text import ChatFormat
from training.rl.trl_seam import generate_turn
from tree_tasks import Episode, Interface, Move, Outcome, Task, task_from_record, task_record
from tree_tasks.interfaces import UPDOWN


def task_prompts(tasks: Iterable[Task]) -> Dataset:
    """Return a dataset whose prompts are the tasks' records, for `chat_rollouts` to play.

    TRL hands a rollout nothing but prompts. The model never reads these.
    """
    return Dataset.from_dict({"prompt": [json.dumps(task_record(task)) for task in tasks]})


def success(won: list[float], **_: object) -> list[float]:
    """Return `won` unchanged: each game's reward from `chat_rollouts`. It is a reward function for TRL."""
    return won


def chat_rollouts(
    prompts: list[str], trainer: GRPOTrainer, interface: Interface = UPDOWN
) -> dict[str, object]:
    """Play a game in the chat format for each prompt, and return what TRL wants of a `rollout_func`.

    The trainer's `max_completion_length` limits each turn.
    """
    model, tokenizer = trainer.model, trainer.processing_class
    episodes = [Episode(task_from_record(json.loads(prompt))).default_to(interface) for prompt in prompts]
    chat = ChatFormat(tokenizer, stop_tokens(model, tokenizer))
    longest = trainer.max_completion_length
    policy = WritingPolicy(model, chat, max_new_tokens=longest)  # It only reads the replies.
    if trainer.use_vllm and trainer.args.vllm_max_model_length:
        policy.context = min(policy.context, trainer.args.vllm_max_model_length)
    renderings = list(map(chat.render, episodes))
    openings = [list(rendering.ids) for rendering in renderings]
    completions: list[list[int]] = [[] for _ in episodes]
    sampled: list[list[int]] = [[] for _ in episodes]  # 1 for a token of a reply, and 0 for one of a result.
    log_probs: list[list[float]] = [[] for _ in episodes]
    live = list(range(len(episodes)))
    # Generation is collective, so a process whose games are over goes on with a prompt that it discards.
    while any(gather_object([bool(live)])):
        contexts = [openings[row] + completions[row] for row in live]
        replies, reply_log_probs = generate_turn(trainer, contexts or openings[:1])
        for slot, row in enumerate(live):
            episode, reply = episodes[row], list(replies[slot])
            renderings[row].wrote(chat.ended(reply))
            move = policy.read_move(contexts[slot], reply, episode)
            episode.step(move or Move(None, Outcome.REPLY_CUT_OFF))
            length = len(contexts[slot]) + len(reply)
            result = [] if episode.outcome else renderings[row].ids[length:]
            if result and length + len(result) + longest > policy.context:
                episode.step(Move(None, Outcome.CONTEXT_FULL))
                result = []
            completions[row] += reply + result
            sampled[row] += [1] * len(reply) + [0] * len(result)
            if reply_log_probs:
                log_probs[row] += [*reply_log_probs[slot], *[0.0] * len(result)]
        live = [row for row in live if episodes[row].outcome is None]
    return {
        "prompt_ids": openings,
        "completion_ids": completions,
        "env_mask": sampled,
        "logprobs": log_probs if trainer.use_vllm else None,
        "won": [episode.reward for episode in episodes],
        "episode": episodes,
    }
