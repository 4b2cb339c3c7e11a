"""A warm-up that teaches a chat model the syntax of a call, and nothing else.

Its chats are not games: every observation and every call is drawn uniformly, whatever came before.
"""

import copy
from collections.abc import Sequence
from itertools import cycle
from typing import cast

import torch
from peft import PeftConfig, get_peft_model
from transformers import PreTrainedModel, PreTrainedTokenizerBase, get_wsd_schedule

from agents.decoding.passes import chosen_states
from agents.families.adapters import merged
from agents.families.backbones import backbone_of
from agents.policies.trajectory import Batch, Choice, Trajectory
from agents.rendering.tool_calls import ChatFormat
from training.config import PPOConfig
from training.preparing import adopt_format, choose_trained_weights, interfaces_to_train_in
from training.pretrain.chat_recall import teach_recall
from tree_tasks.cli.terminal import progress_bar
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import DEAD_END, OPEN
from tree_tasks.game.streams import Stream
from tree_tasks.interfaces import View
from tree_tasks.interfaces.base import Interface
from tree_tasks.interfaces.loading import InterfaceInput

TURNS = (1, 1, 1, 1, 2, 2, 3, 5, 12)
"""Of a step's chats. Most are short: a first call has no earlier one to copy."""
RATE, LORA_RATE = 3e-4, 1e-3


def random_chat(
    chat: ChatFormat, args: PPOConfig, interface: Interface, turns: int, stream: Stream
) -> Trajectory:
    episode = Episode(args.family(1).task(args.seed, stream.below(2**31), "train"), interface=interface)
    ids = chat.render(episode).ids
    view = episode.view()
    choices: list[Choice] = []
    names = Stream("entries", *episode.task.names)
    for turn in range(turns):
        call = interface.write(stream.below(args.k + 1), view)
        reply = chat.reply(interface, call)
        choices += [Choice(turn, len(ids) - 1 + offset, 0, token) for offset, token in enumerate(reply)]
        status = (OPEN, DEAD_END)[stream.below(2)]
        name = f"n{stream.below(args.name_pool)}"
        children = tuple(f"n{number}" for number in names.distinct(args.k, args.name_pool))
        listed_last = view.children or view.siblings
        view = View(
            args.k, status, name, episode.task.names[:1], children if status == OPEN else (), listed_last
        )
        ids += [*reply, *chat.result(interface, call, interface.show(view))]
    return Trajectory(episode, ids[: choices[-1].position + 1], choices, torch.empty(0), torch.empty(0))


def warm_up(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    args: PPOConfig,
    steps: int,
    peft_config: PeftConfig | None,
    interface: InterfaceInput | Sequence[InterfaceInput] = None,
    recall_steps: int = 0,
    recall_layers: int | None = None,
) -> PreTrainedModel:
    """Teaches syntax, and then recall. An adapter is merged, so that a KL penalty refers to the result."""
    interfaces = interfaces_to_train_in(model, interface)
    format, agent = adopt_format(model, tokenizer, args, interfaces)
    in_turn = cycle(interfaces)
    chat = cast(ChatFormat, format)
    peft_config = copy.deepcopy(peft_config)
    choose_trained_weights(model, args, peft_config)
    torch.manual_seed(args.seed)
    model = (get_peft_model(model, peft_config) if peft_config else model).to(args.device).eval()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(
        weights, LORA_RATE if peft_config else RATE, (0.9, 0.98), weight_decay=0, fused=True
    )
    schedule = get_wsd_schedule(optimizer, steps // 10, steps // 2, steps, decay_type="linear")
    with progress_bar(quiet=args.process_index != 0) as bar:
        for step in bar.track(range(steps), description="Warm-up on random calls"):
            stream = Stream("calls", args.seed, step)
            batch = Batch.of(
                [random_chat(chat, args, next(in_turn), turns, stream) for turns in TURNS], model.device
            )
            with torch.autocast(args.device.type, torch.bfloat16, enabled=bool(args.bf16)):
                logits = model.get_output_embeddings()(chosen_states(model, batch))
            torch.nn.functional.cross_entropy(logits.float(), batch.options[batch.choice_mask]).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    model = (merged(model.cpu()) if peft_config else model).requires_grad_(True)
    if recall_steps:
        backbone_of(model).freeze(recall_layers)
        teach_recall(model.to(args.device), chat, args, interfaces, recall_steps)
    model.cpu().requires_grad_(True)
    agent.attach(model)
    return model
