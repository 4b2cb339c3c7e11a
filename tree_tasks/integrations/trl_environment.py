"""The game as an `environment_factory` for TRL's `GRPOTrainer`."""

import inspect
import json
from collections.abc import Callable
from typing import Any, ClassVar

from tree_tasks.errors import InputError
from tree_tasks.game.episode import Environment, Episode, load_environment
from tree_tasks.integrations.stepping import step_and_observe
from tree_tasks.interfaces.base import UPDOWN, Interface, Tool
from tree_tasks.interfaces.loading import InterfaceInput, load_interface
from tree_tasks.sources.records import task_from_record
from tree_tasks.text.calls import read_call, read_calls
from tree_tasks.text.prompts import Message, instructions, observation_text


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
        """Return a subclass whose methods are that interface's tools, for up to k children.

        `environment` is the variant of `Episode` that it plays.
        """
        interface = load_interface(interface)
        methods = {tool["function"]["name"]: _as_method(tool) for tool in interface.tools(k)}
        if taken := methods.keys() & {"reset", "get_reward"}:
            raise InputError(f"TRL needs the name {taken.pop()}, so no tool can have it.")
        chosen = {"_interface": interface, "_environment": load_environment(environment)}
        return type(cls.__name__, (cls,), {**chosen, "down": None, "up": None, **methods})

    def reset(self, **row: Any) -> str:
        """Begin an episode on a dataset row's task, and return the text that TRL adds to the prompt."""
        self._episode = episode = self._environment(task_from_record(row)).default_to(self._interface)
        return f"{instructions(episode.rules)}\n\n{observation_text(episode, 0)}"

    def get_reward(self) -> float:
        """Return the episode's reward. TRL asks for it when the chat has ended."""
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
        """Play a call of the tool with that name, and return the tool's result.

        Once the game has ended, it plays nothing and returns an error text.
        """
        episode = self._episode
        if episode.outcome is not None:
            return "error: the game is over."
        return step_and_observe(episode, read_call(name, arguments, self._interface, episode.view()))


def _as_method(tool: Tool) -> Callable[..., str]:
    """Return a method that plays this tool, from whose signature and docstring TRL rebuilds its schema."""
    function = tool["function"]
    schemas = function["parameters"].get("properties", {})

    def method(self: TreeToolEnvironment, **arguments: object) -> str:
        """Play a call of the tool, and return its result."""
        return self._call(function["name"], arguments)

    lines = [function["description"], "", "Args:"] if schemas else [function["description"]]
    for name, schema in schemas.items():
        choices = f" (choices: {json.dumps(schema['enum'])})" if "enum" in schema else ""
        lines.append(f"    {name}: {schema.get('description', name)}{choices}")
    types = {"integer": int, "number": float, "boolean": bool, "array": list, "object": dict}
    method.__name__ = function["name"]
    method.__doc__ = "\n".join(lines)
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
    """Return rewards that take back the pay for games which evaluation would have ended or changed.

    The environment cannot see that: TRL runs every call in a reply, and answers a wrong one itself.
    """
    penalties = []
    for chat, environment in zip(completions, environments, strict=True):
        episode = environment._environment(environment._episode.task)
        for message in chat:
            if message["role"] == "assistant" and episode.outcome is None:
                functions = [call.get("function", {}) for call in message.get("tool_calls") or []]
                calls = [(function.get("name"), function.get("arguments")) for function in functions]
                allowed = calls if episode.lenient or len(calls) == 1 else []
                episode.step(read_calls(allowed, environment._interface, episode.view()))
        penalties.append(min(episode.reward - environment.get_reward(), 0.0))
    return penalties
