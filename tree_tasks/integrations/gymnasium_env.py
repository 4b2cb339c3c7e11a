"""The game as a Gymnasium environment, with a space of observations that also works across processes."""

import multiprocessing
import string
from collections.abc import Sequence
from ctypes import Array, c_char
from types import ModuleType
from typing import Any, cast

import gymnasium
from gymnasium import spaces
from gymnasium.vector.utils import create_shared_memory, read_from_shared_memory, write_to_shared_memory

from tree_tasks.errors import InputError
from tree_tasks.game.episode import Environment, Episode, load_environment
from tree_tasks.game.moves import Outcome
from tree_tasks.game.tasks import MAX_DEPTH, Stream, Task, TaskFamily
from tree_tasks.interfaces import usual_interface
from tree_tasks.interfaces.loading import InterfaceInput, load_interface
from tree_tasks.sources.options import TreeOptions
from tree_tasks.sources.records import MAX_NAME_LENGTH, MAX_QUERY_LENGTH, task_from_record
from tree_tasks.sources.task_files import FilePath, TaskInput
from tree_tasks.text.prompts import compact_transcript, observation_text, result_text


class AnyText(spaces.Text):
    """The space of all texts up to a length. `sample` and `flatten` know only its charset's letters."""

    def contains(self, x: object) -> bool:
        """Say whether `x` is a text that is short enough, whatever its letters."""
        return isinstance(x, str) and len(x) <= self.max_length


@create_shared_memory.register(AnyText)
def _create_buffers(space: AnyText, n: int = 1, ctx: ModuleType = multiprocessing) -> list[Array[c_char]]:
    """Allocate shared memory for the observations of `n` environments, in UTF-8."""
    return [ctx.RawArray(c_char, 4 * space.max_length + 1) for _ in range(n)]


@write_to_shared_memory.register(AnyText)
def _write_buffer(space: AnyText, index: int, text: str, memory: list[Array[c_char]]) -> None:
    """Write one environment's observation to shared memory."""
    memory[index].value = text.encode()


class _SharedTexts:
    """A live view of the observations in shared memory. Copying it gives their texts.

    `AsyncVectorEnv` reads shared memory only once, and then copies what it got at each step.
    """

    def __init__(self, space: AnyText, memory: list[Array[c_char]], n: int = 1) -> None:
        self._memory = memory

    def __getitem__(self, index: int) -> str:
        return self._memory[index].value.decode()

    def __len__(self) -> int:
        return len(self._memory)

    def __deepcopy__(self, _: object) -> tuple[str, ...]:
        return tuple(self[index] for index in range(len(self)))


read_from_shared_memory.register(AnyText, _SharedTexts)  # type: ignore[arg-type]


class TreeSearchEnv(gymnasium.Env[str, int]):
    """The game for Gymnasium. Observations are text. Action 0 goes up, and i goes to the i-th child.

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
        queries: FilePath | None = None,
        cut: Sequence[int] | None = None,
    ) -> None:
        if family and tasks is not None:
            raise InputError("give a family or tasks, not both.")
        self.family = family or TaskFamily(depth=2)
        self._source = TreeOptions(tasks, queries, cut).training_source(self.family)
        self.environment = load_environment(environment)
        self.lenient = lenient
        self.render_mode = render_mode
        own = [kind for kind in self._source.kinds if isinstance(kind, Task)]
        has_query = any(task.query for task in own)
        self.interface = load_interface(interface) if interface else usual_interface(has_query=has_query)
        self._k = k = max(kind.k for kind in self._source.kinds)
        self.action_space = cast(spaces.Space[int], spaces.Discrete(k + 1))
        names = set[str]().union(*{task.tree_id: task.names for task in own}.values())
        longest = 1000 + (MAX_NAME_LENGTH + 4) * (k + MAX_DEPTH) + 2 * MAX_QUERY_LENGTH
        letters = "".join(sorted(set(string.printable).union(*names)))
        self.observation_space = AnyText(longest, min_length=0, charset=letters)
        self._index = 0
        self._episode: Episode | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        """Begin an episode on the next task, or on `options["task"]`, and return its first observation."""
        super().reset(seed=seed)
        index = self._index if seed is None else 0
        seed = self.np_random_seed
        if seed == -1:  # Gymnasium's mark for a generator that was assigned to `np_random`.
            seed = int(self.np_random.integers(2**63))
            index = 0
        task = (options or {}).get("task") or self._source.draw(seed, index)
        task = task if isinstance(task, Task) else task_from_record(task)
        if task.k > self._k:
            raise InputError(f"the task has k = {task.k}, which is too many for this environment's actions.")
        self._episode = self.environment(task, Stream("gym", seed, index), lenient=self.lenient)
        self._index = index + 1
        return observation_text(self._episode.default_to(self.interface), 0), {}

    def step(self, action: int) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """Take an action. Return the observation, the reward, terminated, truncated and any outcome."""
        episode = self._episode
        if episode is None:
            raise gymnasium.error.ResetNeeded("call reset before step.")
        episode.step(action)
        truncated = episode.outcome is Outcome.STEP_LIMIT
        terminated = episode.outcome is not None and not truncated
        info = {"outcome": episode.outcome.value} if episode.outcome else {}
        return result_text(episode, -1), episode.reward, terminated, truncated, info

    def render(self) -> str | None:
        """Return the episode so far as one line, if there is a render mode."""
        return compact_transcript(self._episode) if self.render_mode and self._episode else None


gymnasium.register("TreeSearch-v0", "tree_tasks.integrations.gymnasium_env:TreeSearchEnv")
