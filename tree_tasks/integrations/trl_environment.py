"""The game as an `environment_factory` for TRL's `GRPOTrainer`, with the prompt that `evaluate` shows."""

from collections.abc import Callable
from typing import ClassVar

from tree_tasks.errors import InputError
from tree_tasks.game.episode import Environment, Episode, load_environment
from tree_tasks.game.tasks import Task
from tree_tasks.integrations.stepping import step_and_observe
from tree_tasks.interfaces import UPDOWN, VARIED, Interface, Tool
from tree_tasks.interfaces.loading import InterfaceInput, load_interface
from tree_tasks.sources.records import task_from_record, task_record
from tree_tasks.storage.files import JsonObject
from tree_tasks.text.calls import read_call, read_calls
from tree_tasks.text.prompts import Message, conversation, refuse_control_tokens


class _CallableTool(dict[str, object]):
    """A tool's schema that TRL can also call. From a method, TRL would build a slightly different schema."""

    def __init__(self, schema: Tool, play: Callable[[str, object], str]) -> None:
        super().__init__(schema)
        self.__name__ = schema["function"]["name"]
        self._play = play

    def __call__(self, /, **arguments: object) -> str:
        """Play a call of the tool, and return its result."""
        return self._play(self.__name__, arguments)


def _tool_stand_in() -> None:
    """Stand for a tool in the class, where TRL looks up the names. It takes the tools from an instance."""


class TreeToolEnvironment:
    """Pass this class to `GRPOTrainer` as `environment_factory`.

    `row` makes the rows of the dataset. Add `rule_penalty` to `reward_funcs`.
    """

    _interface: ClassVar[Interface | None] = None
    """None stands for each task's usual interface."""
    _tools: ClassVar[list[Tool]] = UPDOWN.tools(3)
    _environment: ClassVar[Environment] = Episode
    down = up = _tool_stand_in

    def __init__(self) -> None:
        for schema in self._tools:
            setattr(self, schema["function"]["name"], _CallableTool(schema, self._call))

    @classmethod
    def of(
        cls, interface: InterfaceInput = None, k: int = 3, *, environment: Environment | str | None = None
    ) -> type["TreeToolEnvironment"]:
        """Return a subclass that offers that interface's tools for k children, if TRL can show them.

        `environment` is the variant of `Episode` that it plays.
        """
        shown = load_interface(interface)
        names = [tool["function"]["name"] for tool in shown.tools(k)]
        if shown is VARIED:
            raise InputError("varied draws tools for each task, but TRL fixes them; use training/grpo.py.")
        if taken := set(names) & {"of", "row", "reset", "get_reward"}:
            raise InputError(f"the environment needs the name {taken.pop()}, so no tool can have it.")
        if names != sorted(names):
            raise InputError(f"TRL shows tools in alphabetical order, so {shown.name} must list them so.")
        chosen = {
            "_interface": shown if interface else None,
            "_tools": shown.tools(k),
            "_environment": load_environment(environment),
        }
        return type(
            cls.__name__, (cls,), chosen | {"down": None, "up": None} | dict.fromkeys(names, _tool_stand_in)
        )

    @classmethod
    def row(cls, task: Task) -> JsonObject:
        """Return a dataset's row for the task: its record, with the rules and the root as the `prompt`."""
        return task_record(task) | {"prompt": conversation(cls._begin(task), plain=False)}

    @classmethod
    def _begin(cls, task: Task) -> Episode:
        """Return a new episode of the task. Refuse one that TRL would show otherwise than `evaluate`."""
        refuse_control_tokens(task)
        episode = cls._environment(task).default_to(cls._interface)
        if episode.interface.tools(task.k) != cls._tools:
            raise InputError(
                f"the task is played in the interface {episode.interface.name} with k = {task.k}, whose "
                "tools this environment does not offer; use TreeToolEnvironment.of(interface, k)."
            )
        return episode

    def reset(self, **row: object) -> None:
        """Begin an episode on a row's task, and refuse a row whose prompt is not that of the episode."""
        self._episode = self._begin(task_from_record(row))
        if row.get("prompt") != conversation(self._episode, plain=False):
            raise InputError("the row's prompt is not the one that evaluate shows; make it with row(task).")

    def get_reward(self) -> float:
        """Return the episode's reward. TRL asks for it when the chat has ended."""
        return self._episode.reward

    def _call(self, name: str, arguments: object) -> str:
        """Play a call of the tool with that name, and return the tool's result.

        Once the game has ended, it plays nothing and returns an error text.
        """
        episode = self._episode
        if episode.outcome is not None:
            return "error: the game is over."
        return step_and_observe(episode, read_call(name, arguments, episode.interface, episode.view()))


def rule_penalty(
    completions: list[list[Message]], environments: list[TreeToolEnvironment], **_: object
) -> list[float]:
    """Return rewards that take back the pay for games which evaluation would have ended or changed.

    The environment cannot see that: TRL runs every call in a reply, and answers an unknown tool itself.
    """
    penalties = []
    for chat, environment in zip(completions, environments, strict=True):
        episode = environment._begin(environment._episode.task)
        for message in chat:
            if message["role"] == "assistant" and episode.outcome is None:
                functions = [call.get("function", {}) for call in message.get("tool_calls") or []]
                calls = [(function.get("name"), function.get("arguments")) for function in functions]
                allowed = calls if episode.lenient or len(calls) == 1 else []
                episode.step(read_calls(allowed, episode.interface, episode.view()))
        penalties.append(min(episode.reward - environment.get_reward(), 0.0))
    return penalties
