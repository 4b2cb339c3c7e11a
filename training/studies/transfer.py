"""What a chat agent can do outside the game that it was trained in, with no more training."""

from dataclasses import replace
from pathlib import Path

import torch

from agents import load_agent
from agents.families.loading import load_model
from agents.options import AgentOptions
from training.studies.measures import rows_on
from training.studies.study import Result
from tree_tasks.game.streams import Stream
from tree_tasks.game.tasks import Task, TaskFamily

GAMES = 50
WORDS = (
    "apple basket candle desert engine forest garden harbor island jacket kitchen ladder market needle ocean "
    "pencil quarry river saddle temple umbrella valley window yard anchor bridge castle drawer fence glove"
).split()
TEXT = (
    "The ferry left the harbour a little after seven, when the fog had lifted enough to see the far shore. "
    "Most of the passengers were on their way to work, and they stood in the warm cabin with their coffee, "
    "reading the news or talking about the weekend. A school class had taken over the upper deck. Their "
    "teacher tried to explain why the tide comes in twice a day, but the children were more interested in a "
    "seal that had followed the boat for some time. Water expands when it freezes, she told them later, and "
    "that is why ice floats and why the fish in a lake can survive the winter. On the other side, the bus "
    "was already waiting. The driver had worked on this route for nineteen years and knew nearly everyone by "
    "name. He said that the town had changed less than people thought. The bakery still opened at six, the "
    "library still closed on Mondays, and the council was still arguing about whether to build a bridge."
)


def transfer(folder: Path, start: str, seed: int, dtype: str) -> Result:
    """`start` is the model before any training."""
    with_words = [_with_words(TaskFamily(2).task(seed, index, "test")) for index in range(GAMES)]
    in_files = load_agent(folder, interface="files", dtype=dtype)
    return {
        "files": rows_on(in_files, seed, {"depths": [2], "episodes": GAMES})[0],
        "words": rows_on(load_agent(folder, dtype=dtype), seed, {"tasks": with_words})[0],
        "text_loss": {"before": text_loss(start), "after": text_loss(str(folder))},
    }


@torch.no_grad()
def text_loss(name: str) -> float:
    """In nats a token."""
    model, tokenizer, _ = load_model(name, AgentOptions(device="cpu", dtype="float32"))
    ids = torch.tensor([tokenizer.encode(TEXT)])
    return float(torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:]))


def _with_words(task: Task) -> Task:
    chosen = Stream("words", task.digest.hex()).distinct(len(task.names), len(WORDS))
    return replace(task, names=tuple(WORDS[index] for index in chosen))
