"""The game as a Gymnasium environment."""

import string
from collections.abc import Sequence
from functools import partial
from typing import Any

import gymnasium
from gymnasium import spaces
from gymnasium.vector.utils import read_from_shared_memory

from tree_tasks.errors import InputError
from tree_tasks.game.episode import Episode, Outcome
from tree_tasks.game.streams import Stream
from tree_tasks.game.tasks import MAX_DEPTH, RAGGED, Task, TaskFamily
from tree_tasks.game.variants import Environment, load_environment
from tree_tasks.interfaces import UPDOWN, InterfaceInput, load_interface
from tree_tasks.sources.records import task_from_record
from tree_tasks.sources.task_files import TaskDraws, TaskInput
from tree_tasks.text.messages import compact_transcript, observation_text, result_text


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
    """Observations are text such as `open n17`. Action 0 goes up, and i goes to the i-th child.

    After `reset(seed=s)`, episodes play `family.task(s, 0)`, `family.task(s, 1)` and so on, or draws
    from your own `tasks`. `reset(options={"task": task})` plays that one.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 1}  # noqa: RUF012 - as Gymnasium declares it

    def __init__(
        self,
        family: TaskFamily | None = None,
        *,
        lenient: bool = False,
        render_mode: str | None = None,
        interface: InterfaceInput = None,
        tasks: TaskInput | None = None,
        environment: Environment | str | None = None,
    ) -> None:
        self._source = TaskDraws(family, tasks)
        self.family, self.environment = self._source.family, load_environment(environment)
        self.lenient = lenient
        self.render_mode = render_mode
        self.action_space: Any = spaces.Discrete(self._source.k + 1)
        self.interface = load_interface(interface)
        self.observation_space = _Text(100, charset=string.ascii_lowercase + string.digits + " _:.")
        if (
            self.interface is not UPDOWN
            or self.environment is not Episode
            or tasks
            or self.family.shape == RAGGED
        ):
            names = {name for tree in self._source.trees for name in tree.names}
            longest = max(map(len, names), default=10) + 4
            letters = "".join(sorted(set(string.printable).union(*names)))
            self.observation_space = _Text(1000 + longest * (self._source.k + MAX_DEPTH), charset=letters)
        self._index = 0
        self._episode: Episode | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        index = self._index if seed is None else 0
        task = (options or {}).get("task") or self._source.draw(self.np_random_seed, index)
        task = task if isinstance(task, Task) else task_from_record(task)
        if task.k >= self.action_space.n:
            raise InputError(f"the task has k = {task.k}, which is too many for this environment's actions.")
        self._episode = self.environment(
            task, Stream("gym", self.np_random_seed, index), lenient=self.lenient
        )
        self._index = index + 1
        return observation_text(self._episode, 0, self.interface), {}

    def step(self, action: int) -> tuple[str, float, bool, bool, dict[str, Any]]:
        episode = self._episode
        if episode is None:
            raise gymnasium.error.ResetNeeded("call reset before step.")
        episode.step(action)
        truncated = episode.outcome is Outcome.STEP_LIMIT
        terminated = episode.outcome is not None and not truncated
        info = {"outcome": episode.outcome.value} if episode.outcome else {}
        return result_text(episode, -1, self.interface), episode.reward, terminated, truncated, info

    def render(self) -> Any:
        if self.render_mode and self._episode:
            return compact_transcript(self._episode, interface=self.interface)
        return None


gymnasium.register("TreeSearch-v0", "tree_tasks.integrations.gymnasium_env:TreeSearchEnv")
