"""The rules behind two standard environment classes: Gymnasium's, and TRL's `environment_factory`."""

import inspect
import json
import string
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import gymnasium
from gymnasium import spaces
from gymnasium.vector.utils import read_from_shared_memory

from tree_tasks.errors import InputError
from tree_tasks.interfaces import UPDOWN, Interface, InterfaceInput, Tool, View, load_interface
from tree_tasks.rules import Episode, Move, Outcome
from tree_tasks.sources.records import task_from_record
from tree_tasks.sources.task_files import TaskDraws, TaskInput
from tree_tasks.streams import Stream
from tree_tasks.tasks import MAX_DEPTH, RAGGED, Task, TaskFamily
from tree_tasks.text.messages import Message, compact_transcript, observation_text, result_text
from tree_tasks.text.prompts import Briefing, conversation
from tree_tasks.text.replies import read_call
from tree_tasks.variants import Environment, load_environment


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


gymnasium.register("TreeSearch-v0", "tree_tasks.environments:TreeSearchEnv")


class TreeToolEnvironment:
    """Pass this class to `GRPOTrainer` as `environment_factory`.

    Dataset rows are task records with a `prompt`. TRL offers every other public method as a
    tool, and builds its schema from the docstring. Add `rule_penalty` to `reward_funcs`.
    """

    _interface: ClassVar[Interface] = UPDOWN
    _environment: ClassVar[Environment] = Episode

    @classmethod
    def of(
        cls, interface: InterfaceInput = None, k: int = 3, *, environment: Environment | str | None = None
    ) -> type["TreeToolEnvironment"]:
        """A class that plays that variant. Its methods are the interface's tools, for up to k children."""
        interface = load_interface(interface)
        methods = {tool["function"]["name"]: _as_method(tool) for tool in interface.tools(k)}
        if taken := methods.keys() & {"reset", "get_reward"}:
            raise InputError(f"TRL needs the name {taken.pop()}, so no tool can have it.")
        chosen = {"_interface": interface, "_environment": load_environment(environment)}
        return type(cls.__name__, (cls,), {**chosen, "down": None, "up": None, **methods})

    def __init__(self, *, show_rules: bool = True) -> None:
        self._show_rules = show_rules

    def reset(self, **row: Any) -> str:
        self._episode = episode = self._environment(task_from_record(row))
        rules = conversation(episode, plain=False, briefing=Briefing(self._interface))[0]["content"]
        seen = observation_text(episode, 0, self._interface)
        return f"{rules}\n\n{seen}" if self._show_rules else seen

    def get_reward(self) -> float:
        return self._episode.reward

    def down(self, child: int) -> str:
        """Move to a child of the current node.

        Args:
            child: Which child, counting from 1.
        """
        return self._call("down", child)

    def up(self) -> str:
        """Move to the parent of the current node."""
        return self._call("up", None)

    def _call(self, name: str, arguments: object) -> str:
        return self._play(read_call(name, arguments, self._interface, View.of(self._episode)))

    def _play(self, move: Move) -> str:
        episode = self._episode
        if episode.outcome is not None:
            return "error: the game is over."
        episode.step(move)
        return result_text(episode, -1, self._interface)


def _as_method(tool: Tool) -> Callable[..., str]:
    """A method from whose signature and docstring TRL builds this schema again."""
    function = tool["function"]
    schemas = function["parameters"].get("properties", {})

    def method(self: TreeToolEnvironment, **arguments: object) -> str:
        return self._call(function["name"], arguments)

    lines = [function["description"], "", "Args:"] if schemas else [function["description"]]
    for name, schema in schemas.items():
        choices = f" (choices: {json.dumps(schema['enum'])})" if "enum" in schema else ""
        lines.append(f"    {name}: {schema.get('description', name)}{choices}")
    types = {"integer": int, "number": float, "boolean": bool, "array": list, "object": dict}
    method.__name__, method.__doc__ = function["name"], "\n".join(lines)
    method.__annotations__ = {name: types.get(schema.get("type"), str) for name, schema in schemas.items()}
    parameters = [
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=kind)
        for name, kind in {"self": inspect.Parameter.empty, **method.__annotations__}.items()
    ]
    method.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return method


def rule_penalty(
    completions: list[list[Message]], environments: list[TreeToolEnvironment], **_: Any
) -> list[float]:
    """A reward function that takes back the reward of a game which evaluation would have ended or changed.

    The environment cannot see that: TRL runs every call in a reply, and answers a wrong one itself.
    """
    penalties = []
    for chat, environment in zip(completions, environments, strict=True):
        episode = environment._environment(environment._episode.task)
        for calls in (each.get("tool_calls") for each in chat if each["role"] == "assistant"):
            if episode.outcome is None:
                function = calls[0].get("function", {}) if calls and len(calls) == 1 else {}
                name, arguments = function.get("name"), function.get("arguments")
                episode.step(read_call(name, arguments, environment._interface, View.of(episode)))
        penalties.append(min(episode.reward - environment.get_reward(), 0.0))
    return penalties
