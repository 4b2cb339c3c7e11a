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
from tree_tasks.game.memory import ALL, OWN, Memory
from tree_tasks.game.moves import FORGET, Outcome
from tree_tasks.game.tasks import MAX_DEPTH, Stream, Task, TaskFamily
from tree_tasks.integrations.stepping import step_and_observe
from tree_tasks.interfaces import usual_interface
from tree_tasks.interfaces.loading import InterfaceInput, load_interface
from tree_tasks.sources.options import TreeOptions
from tree_tasks.sources.records import MAX_NAME_LENGTH, MAX_QUERY_LENGTH, task_from_record
from tree_tasks.sources.task_files import FilePath, TaskInput
from tree_tasks.storage.files import JsonObject
from tree_tasks.text.prompts import compact_transcript, observation_text, parse_reply

ROOM_FOR_TURNS = 32
"""An observation of several turns may be so many times as long as the longest of one."""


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
    Under a limited `memory`, an observation holds all the shown turns. With `own:N`, the last action forgets.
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
        memory: Memory | str = ALL,
    ) -> None:
        """Load the tasks, interface and variant, and size the action and observation spaces to fit them.

        Giving both a `family` and `tasks` is refused. With neither, it plays perfect trees of depth 2.
        """
        if family and tasks is not None:
            raise InputError("give a family or tasks, not both.")
        self.family = family or TaskFamily(depth=2)
        self._source = TreeOptions(tasks, queries, cut).training_source(self.family)
        self.environment = load_environment(environment)
        self.lenient = lenient
        self.memory = Memory.of(memory)
        self.render_mode = render_mode
        own = [kind for kind in self._source.kinds if isinstance(kind, Task)]
        has_query = any(task.query for task in own)
        self.interface = load_interface(interface) if interface else usual_interface(has_query=has_query)
        self._k = k = max(kind.k for kind in self._source.kinds)
        actions = k + 2 if self.memory.kind == OWN else k + 1
        self.action_space = cast(spaces.Space[int], spaces.Discrete(actions))
        names = set[str]().union(*{task.tree_id: task.names for task in own}.values())
        longest = 1000 + (MAX_NAME_LENGTH + 4) * (k + MAX_DEPTH) + 2 * MAX_QUERY_LENGTH
        if lenient or self.memory.kind != ALL:
            longest *= ROOM_FOR_TURNS
        letters = "".join(sorted(set(string.printable).union(*names)))
        self.observation_space = AnyText(longest, min_length=0, charset=letters)
        self._index = 0
        self._episode: Episode | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        """Begin an episode on the next task, or on `options["task"]`. Return its first observation, and `{}`.

        A `seed` starts its sequence of tasks anew.
        """
        super().reset(seed=seed)
        index = self._index if seed is None else 0
        seed = self.np_random_seed
        if seed == -1:  # Gymnasium's mark for a generator that was assigned to `np_random`.
            seed = int(self.np_random.integers(2**63))
            index = 0
        self._episode = self.new_episode(seed, index, (options or {}).get("task"))
        self._index = index + 1
        return observation_text(self._episode, 0), {}

    def new_episode(self, seed: int, index: int, task: Task | JsonObject | None = None) -> Episode:
        """Begin the episode of that seed and index: on its own task, or on the given task or record.

        A task with more children than there are actions is refused.
        """
        task = task or self._source.draw(seed, index)
        task = task if isinstance(task, Task) else task_from_record(task)
        if task.k > self._k:
            raise InputError(f"the task has k = {task.k}, which is too many for this environment's actions.")
        episode = self.environment(task, Stream("gym", seed, index), lenient=self.lenient, memory=self.memory)
        return episode.default_to(self.interface)

    def step(self, action: int | str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """Play an action or a model's reply. Return the observation, reward, terminated, truncated, info.

        Only the step limit truncates. At the end, `info` has the `outcome`.
        """
        episode = self._episode
        if episode is None:
            raise gymnasium.error.ResetNeeded("call reset before step.")
        if self.memory.kind == OWN and action == self._k + 1:
            action = FORGET
        text = step_and_observe(episode, parse_reply(action, episode) if isinstance(action, str) else action)
        truncated = episode.outcome is Outcome.STEP_LIMIT
        terminated = episode.outcome is not None and not truncated
        info = {"outcome": episode.outcome.value} if episode.outcome else {}
        return text, episode.reward, terminated, truncated, info

    def render(self) -> str | None:
        """Return the episode's shown turns as one line, if there is a render mode."""
        return compact_transcript(self._episode) if self.render_mode and self._episode else None


gymnasium.register("TreeSearch-v0", "tree_tasks.integrations.gymnasium_env:TreeSearchEnv")
