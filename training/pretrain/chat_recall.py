"""A warm-up that teaches a chat model to look up which calls followed a name earlier in the chat.

Its chats are not games: statuses, names and calls are all drawn at random. A linear layer reads the answer
from the model's state, and is then thrown away. The model itself still writes uniformly random calls.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor
from transformers import PreTrainedModel, get_wsd_schedule

from agents.decoding.passes import chosen_states
from agents.policies.trajectory import Batch, Choice, Trajectory
from agents.rendering.tool_calls import ChatFormat
from training.config import PPOConfig
from tree_tasks.cli.terminal import progress_bar
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import DEAD_END, OPEN, UP
from tree_tasks.game.streams import Stream
from tree_tasks.interfaces import View
from tree_tasks.interfaces.base import Interface

TURNS = (16, 16, 16, 28, 28, 56)
"""Of a step's one chat, in equal phases."""
TURNS_A_NAME, FRESH_NAMES = 6, 0.2
"""Most turns draw from a few names, so that names come back. This share draws from the whole pool."""
RULES_EVERY = 8
"""Only one chat in so many begins with the rules, which would otherwise take much of the time."""
RATE, READER_RATE = 1.5e-4, 5e-4


class RecallChat(NamedTuple):
    trajectory: Trajectory
    decides: Bool[Tensor, " choice"]
    """The tokens at which the calls part."""
    earlier: Float[Tensor, "decision action"]
    """At each of those, 1 for every call that followed the current name before."""


def recall_chat(
    chat: ChatFormat, args: PPOConfig, interface: Interface, turns: int, stream: Stream, *, rules: bool
) -> RecallChat:
    episode = Episode(args.family(1).task(args.seed, stream.below(2**31), "train"), interface=interface)

    def view_of(status: str, name: str) -> View:
        """A name always comes with the same entries, so that a call means the same each time."""
        entries = tuple(f"n{number}" for number in Stream("entries", name).distinct(args.k, args.name_pool))
        return View(args.k, status, name, (), entries if status == OPEN else (), entries)

    view = view_of(OPEN, episode.observation.name)
    ids = list(chat.opening(episode.rules, view))
    if not rules:
        ids = [ids[0], *chat.result(interface, interface.write(UP, view), interface.show(view))]
    few = [view.name, *(f"n{stream.below(args.name_pool)}" for _ in range(max(turns // TURNS_A_NAME - 1, 1)))]
    followed: dict[str, set[int]] = defaultdict(set)
    choices = []
    decides = []
    earlier = []
    for turn in range(turns):
        replies = chat.calls(interface, view)
        action = stream.below(len(replies))
        reply = replies[action]
        call = interface.write(action, view)
        for offset, token in enumerate(reply):
            choices.append(Choice(turn, len(ids) - 1 + offset, 0, token))
            decides.append(len({other[offset] for other in replies if other[:offset] == reply[:offset]}) > 1)
            if decides[-1]:
                earlier.append([float(other in followed[view.name]) for other in range(len(replies))])
        followed[view.name].add(action)
        is_fresh = stream.random() < FRESH_NAMES
        status = (OPEN, DEAD_END)[stream.below(2)]
        view = view_of(
            status, f"n{stream.below(args.name_pool)}" if is_fresh else few[stream.below(len(few))]
        )
        ids += [*reply, *chat.result(interface, call, interface.show(view))]
    trajectory = Trajectory(episode, ids[: choices[-1].position + 1], choices, torch.empty(0), torch.empty(0))
    return RecallChat(trajectory, torch.tensor(decides), torch.tensor(earlier))


def teach_recall(
    model: PreTrainedModel, chat: ChatFormat, args: PPOConfig, interfaces: Sequence[Interface], steps: int
) -> None:
    """Trains the weights that require a gradient. The loss on the calls' tokens keeps their syntax."""
    output = model.get_output_embeddings()
    weights = [each for each in model.parameters() if each.requires_grad]
    reader = torch.nn.Linear(output.in_features, args.k + 1).to(model.device)
    optimizer = torch.optim.AdamW(weights, RATE, (0.9, 0.98), weight_decay=0, fused=True)
    optimizer.add_param_group({"params": reader.parameters(), "lr": READER_RATE})
    schedule = get_wsd_schedule(optimizer, steps // 30, steps // 2, steps, decay_type="linear")
    usual, right = model.config._attn_implementation, 0.0
    if args.bf16 and model.device.type == "cpu":  # There, plain attention has the quicker gradient.
        model.set_attn_implementation("eager")
    with progress_bar(quiet=args.process_index != 0) as bar:
        line = bar.add_task("Warm-up on recall", total=steps)
        for step in range(steps):
            turns = TURNS[len(TURNS) * step // steps]
            stream = Stream("recall", args.seed, step)
            interface = interfaces[Stream("interface", args.seed, step).below(len(interfaces))]
            drawn = recall_chat(chat, args, interface, turns, stream, rules=step % RULES_EVERY == 0)
            batch = Batch.of([drawn.trajectory], model.device)
            earlier = drawn.earlier.to(model.device)
            with torch.autocast(model.device.type, torch.bfloat16, enabled=bool(args.bf16)):
                states = chosen_states(model, batch)
                logits = output(states)
            recalled = reader(states[drawn.decides.to(model.device)].float())
            syntax_loss = F.cross_entropy(logits.float(), batch.options[batch.choice_mask])
            (syntax_loss + F.binary_cross_entropy_with_logits(recalled, earlier)).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            right += 0.1 * (((recalled > 0) == earlier).all(1).float().mean().item() - right)
            bar.update(line, advance=1, description=f"Warm-up on recall, {right:.0%} right")
    model.set_attn_implementation(usual)
