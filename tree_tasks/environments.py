"""The rules behind two standard interfaces: Gymnasium's, and TRL's `environment_factory`."""

import string
from collections.abc import Sequence
from functools import partial
from typing import Any

import gymnasium
from gymnasium import spaces
from gymnasium.vector.utils import read_from_shared_memory

from tree_tasks.rules import Episode, Move, Outcome
from tree_tasks.sources.records import task_from_record
from tree_tasks.tasks import TaskFamily
from tree_tasks.text.messages import Message, compact_transcript, result_text, rules_text
from tree_tasks.text.replies import move_from_call


class _Text(spaces.Text):
    """`AsyncVectorEnv` reads a plain `Text` from shared memory only once, and never sees it change."""


class _SharedTexts(Sequence[str]):
    def __init__(self, space: _Text, memory: Any, n: int = 1) -> None:
        self._read = partial(read_from_shared_memory.dispatch(spaces.Text), space, memory, n)

    def __getitem__(self, index: Any) -> Any:
        return self._read()[index]

    def __len__(self) -> int:
        return len(self._read())

    def __deepcopy__(self, _: Any) -> Any:
        return self._read()


read_from_shared_memory.register(_Text, _SharedTexts)  # type: ignore[arg-type]


class TreeSearchEnv(gymnasium.Env[str, int]):
    """Observations are text such as `open n17`. Action 0 is `up()`, and i is `down(i)`.

    After `reset(seed=s)`, episodes play `family.task(s, 0)`, `family.task(s, 1)` and so on.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 1}  # noqa: RUF012 - as Gymnasium declares it

    def __init__(
        self, family: TaskFamily | None = None, *, lenient: bool = False, render_mode: str | None = None
    ) -> None:
        self.family = family or TaskFamily(depth=2)
        self.lenient = lenient
        self.render_mode = render_mode
        self.action_space: Any = spaces.Discrete(self.family.k + 1)
        self.observation_space = _Text(100, charset=string.ascii_lowercase + string.digits + " _:.")
        self._index = 0
        self._episode: Episode | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        index = self._index if seed is None else 0
        self._episode = Episode(self.family.task(self.np_random_seed, index), lenient=self.lenient)
        self._index = index + 1
        return str(self._episode.observation), {}

    def step(self, action: int) -> tuple[str, float, bool, bool, dict[str, Any]]:
        episode = self._episode
        if episode is None:
            raise gymnasium.error.ResetNeeded("call reset before step.")
        episode.step(action)
        truncated = episode.outcome is Outcome.STEP_LIMIT
        terminated = episode.outcome is not None and not truncated
        info = {"outcome": episode.outcome.value} if episode.outcome else {}
        return result_text(episode, -1), episode.reward, terminated, truncated, info

    def render(self) -> Any:
        return compact_transcript(self._episode) if self.render_mode and self._episode else None


class TreeToolEnvironment:
    """Pass this class to `GRPOTrainer` as `environment_factory`.

    Dataset rows are task records with a `prompt`. TRL offers every other public method as a
    tool, and builds its schema from the docstring. Add `rule_penalty` to `reward_funcs`.
    """

    def __init__(self, *, show_rules: bool = True) -> None:
        self._show_rules = show_rules

    def reset(self, **row: Any) -> str:
        self._episode = episode = Episode(task_from_record(row))
        return (
            f"{rules_text(episode.task.k)}\n\n{episode.observation}"
            if self._show_rules
            else str(episode.observation)
        )

    def get_reward(self) -> float:
        return self._episode.reward

    def down(self, child: int) -> str:
        """Move to a child of the current node.

        Args:
            child: Which child, counting from 1.
        """
        return self._play(move_from_call("down", child, k=self._episode.task.k))

    def up(self) -> str:
        """Move to the parent of the current node."""
        return self._play(move_from_call("up", None, k=self._episode.task.k))

    def _play(self, move: Move) -> str:
        episode = self._episode
        if episode.outcome is not None:
            return "error: the game is over."
        episode.step(move)
        return result_text(episode, -1)


def rule_penalty(
    completions: list[list[Message]], environments: list[TreeToolEnvironment], **_: Any
) -> list[float]:
    """A reward function that takes back the reward of a game which evaluation would have ended or changed.

    The environment cannot see that: TRL runs every call in a reply, and answers a wrong one itself.
    """
    penalties = []
    for chat, environment in zip(completions, environments, strict=True):
        episode = Episode(environment._episode.task)
        for calls in (each.get("tool_calls") for each in chat if each["role"] == "assistant"):
            if episode.outcome is None:
                function = calls[0].get("function", {}) if calls and len(calls) == 1 else {}
                episode.step(
                    move_from_call(function.get("name"), function.get("arguments"), k=episode.task.k)
                )
        penalties.append(min(episode.reward - environment.get_reward(), 0.0))
    return penalties
