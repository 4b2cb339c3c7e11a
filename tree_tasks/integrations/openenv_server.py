"""The game as an OpenEnv environment, with the extra `openenv`. `tree-tasks serve` runs it."""

from functools import partial
from random import SystemRandom
from uuid import uuid4

from fastapi import FastAPI
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from pydantic import JsonValue

from tree_tasks.errors import InputError
from tree_tasks.game.episode import Episode
from tree_tasks.game.streams import Stream
from tree_tasks.interfaces import Interface, View
from tree_tasks.sources.task_files import TaskDraws
from tree_tasks.text.messages import observation_text, result_text
from tree_tasks.text.prompts import Briefing, conversation
from tree_tasks.text.replies import read_call, read_reply


class TreeAction(Action):
    """A tool call by its `name` and `arguments`, or else a model's whole `reply`."""

    name: str | None = None
    arguments: JsonValue = None
    reply: str = ""


class TreeObservation(Observation):
    """Only the first has the rules and the tools, and only the last an outcome."""

    text: str
    rules: str | None = None
    tools: list[object] | None = None
    outcome: str | None = None


class TreeEnvironment(Environment):
    """One session. Neither an observation nor the state holds the tree, its goal or its seed."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, tasks: TaskDraws, interface: Interface, variant: type[Episode], lenient: bool) -> None:
        super().__init__()
        self._tasks, self._interface, self._variant, self._lenient = tasks, interface, variant, lenient
        self._seed, self._index = SystemRandom().getrandbits(63), 0
        self._episode: Episode | None = None
        self._id: str | None = None

    def reset(self, seed: int | None = None, episode_id: str | None = None, **_: object) -> TreeObservation:
        """As in `TreeSearchEnv`: a seed fixes this game, and those that follow it."""
        self._seed, self._index = (self._seed, self._index + 1) if seed is None else (seed, 0)
        task, stream = self._tasks.draw(self._seed, self._index), Stream("gym", self._seed, self._index)
        self._episode = episode = self._variant(task, stream, lenient=self._lenient)
        self._id = episode_id or str(uuid4())
        return TreeObservation(
            text=observation_text(episode, 0, self._interface),
            rules=conversation(episode, plain=False, briefing=Briefing(self._interface))[0]["content"],
            tools=list(self._interface.tools(task.k)),
        )

    def step(self, action: TreeAction, timeout_s: float | None = None, **_: object) -> TreeObservation:
        episode, interface = self._episode, self._interface
        if episode is None or episode.outcome is not None:
            raise InputError("no game is under way in this session; call reset.")
        view = View.of(episode)
        episode.step(
            read_call(action.name, action.arguments, interface, view)
            if action.name
            else read_reply(action.reply, interface, view)
        )
        done = episode.outcome is not None
        return TreeObservation(
            text=result_text(episode, -1, interface),
            done=done,
            reward=episode.reward if done else 0.0,
            outcome=episode.outcome,
        )

    @property
    def state(self) -> State:
        return State(episode_id=self._id, step_count=len(self._episode.steps) if self._episode else 0)


def build_app(
    tasks: TaskDraws, interface: Interface, variant: type[Episode], *, lenient: bool, sessions: int
) -> FastAPI:
    session = partial(TreeEnvironment, tasks, interface, variant, lenient)
    app: FastAPI = create_fastapi_app(session, TreeAction, TreeObservation, max_concurrent_envs=sessions)
    return app
