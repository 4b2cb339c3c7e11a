"""`python -m benchmarks.playing FOLDER [URL]`: a chat agent plays, beside stock `generate` and a server.

Each side plays the same games in float32, on one thread, 16 at a time. FOLDER is an exported agent. For
llama.cpp, build it for this CPU, convert the folder with `--outtype f32`, and start
`llama-server --jinja -t 1 -np 16 -c 32768 -m FILE.gguf`.
"""

import json
import sys
import time
from collections.abc import Sequence

import torch

from agents.evaluation.playing import play_episodes
from agents.families.loading import load_model
from agents.loading import load_agent
from agents.options import AgentOptions
from agents.rendering.responses import ReplyReader
from agents.rollouts import Act, Agent
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import Move
from tree_tasks.game.streams import Stream
from tree_tasks.game.tasks import TaskFamily
from tree_tasks.sources.transfer import with_words
from tree_tasks.text.prompts import conversation

GAMES, BATCH = 32, 16


class StockGenerate(Agent):
    """It reads each whole chat again every turn, as the card's code does."""

    batch_size = BATCH

    def __init__(self, folder: str) -> None:
        self._model, self._tokenizer, _ = load_model(folder, AgentOptions(device="cpu", dtype="float32"))
        self._replies = ReplyReader(self._tokenizer, self._model.config, tools=True)

    def begin(self, episodes: Sequence[Episode]) -> Act:
        return lambda live: self._moves([episodes[index] for index in live])

    def _moves(self, games: list[Episode]) -> list[Move]:
        chats = [(conversation(game, plain=False), game.interface.tools(game.task.k)) for game in games]
        texts = [
            self._tokenizer.apply_chat_template(*chat, add_generation_prompt=True, tokenize=False)
            for chat in chats
        ]
        inputs = self._tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
        written = self._model.generate(**inputs)[:, inputs["input_ids"].shape[1] :]
        replies = self._tokenizer.batch_decode(written, skip_special_tokens=True)
        return [
            self._replies.read(text, reply, str(self._tokenizer.eos_token), game)
            for text, reply, game in zip(texts, replies, games, strict=True)
        ]


def _played(agent: Agent, count: int) -> dict[str, float]:
    games = [
        Episode(with_words(TaskFamily(2).task(0, index, "test")), Stream(index), interface="files")
        for index in range(count)
    ]
    began = time.perf_counter()
    actions = sum(len(game.steps) for _, game in play_episodes(agent, enumerate(games)))
    seconds = time.perf_counter() - began
    return {"actions_per_second": actions / seconds, "success": sum(game.reward for game in games) / count}


def playing(folder: str, base_url: str | None = None) -> dict[str, dict[str, float]]:
    torch.set_num_threads(1)
    sides = {
        "ours": _played(load_agent(folder, device="cpu", dtype="float32", batch_size=BATCH), GAMES),
        "generate": _played(StockGenerate(folder), BATCH),
    }
    if base_url:
        served = load_agent(folder, base_url=base_url, concurrency=BATCH, interface="files", timeout=600)
        sides["server"] = _played(served, GAMES)
    ours = sides["ours"]["actions_per_second"]
    return {
        name: side | {"ours_over_this": ours / side["actions_per_second"]} for name, side in sides.items()
    }


if __name__ == "__main__":
    print(json.dumps(playing(*sys.argv[1:])))
