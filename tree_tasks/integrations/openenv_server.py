"""The game as an OpenEnv environment, with the extra `openenv`. `tree-tasks serve` runs it."""

from collections.abc import Callable
from functools import partial
from random import SystemRandom
from uuid import uuid4

from fastapi import FastAPI, HTTPException
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.serialization import serialize_observation
from openenv.core.env_server.types import ResetRequest, ResetResponse, StepRequest, StepResponse
from pydantic import ConfigDict, JsonValue

from tree_tasks.errors import InputError
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import Move
from tree_tasks.integrations.stepping import step_and_observe
from tree_tasks.text.calls import read_call
from tree_tasks.text.prompts import instructions, observation_text
from tree_tasks.text.replies import read_reply

NewEpisode = Callable[[int, int], Episode]
"""Begins the episode with that seed and index."""


class TreeAction(Action):
    """A model's whole `reply`, or else a tool call by its `name` and `arguments`.

    The schema calls `reply` required, since that is how a client such as verifiers learns where text goes.
    """

    model_config = ConfigDict(extra="allow", json_schema_extra={"required": ["reply"]})
    reply: JsonValue = None
    name: JsonValue = None
    arguments: JsonValue = None

    def move(self, episode: Episode) -> Move:
        """Return this action as a move, without playing it: its tool call, or else the call in its `reply`.

        With neither, or a call with unknown fields and no reply, the action's own JSON is read as the reply.
        """
        if self.name and not self.model_extra:
            return read_call(self.name, self.arguments, episode.interface, episode.view())
        text = self.model_dump_json(exclude_unset=True) if self.reply is None else str(self.reply)
        return read_reply(text, episode.interface, episode.view())


class TreeObservation(Observation):
    """What a client sees. Only the first has the rules and the tools, and only the last an outcome."""

    text: str
    rules: str | None = None
    tools: list[object] | None = None
    outcome: str | None = None


class TreeEnvironment(Environment):
    """One session. Neither an observation nor the state holds the tree, its goal or its seed."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, new_episode: NewEpisode) -> None:
        """Make a session with a random seed and no game yet. `reset` begins one with `new_episode`."""
        super().__init__()
        self._new_episode = new_episode
        self._seed, self._index = SystemRandom().getrandbits(63), 0
        self._episode: Episode | None = None
        self._id: str | None = None

    def reset(self, seed: int | None = None, episode_id: str | None = None, **_: object) -> TreeObservation:
        """Begin the session's next game, and return its first observation with the rules and the tools.

        As in `TreeSearchEnv`, a seed fixes this game and those that follow.
        """
        self._seed, self._index = (self._seed, self._index + 1) if seed is None else (seed, 0)
        self._episode = episode = self._new_episode(self._seed, self._index)
        self._id = episode_id or str(uuid4())
        return TreeObservation(
            text=observation_text(episode, 0),
            rules=instructions(episode.rules),
            tools=list(episode.interface.tools(episode.task.k)),
        )

    def step(self, action: TreeAction, timeout_s: float | None = None, **_: object) -> TreeObservation:
        """Play an action, and return the next observation, whose reward is 0 until the game ends.

        It raises `InputError` if no game is under way.
        """
        episode = self._episode
        if episode is None or episode.outcome is not None:
            raise InputError("no game is under way in this session; call reset.")
        text = step_and_observe(episode, action.move(episode))
        done = episode.outcome is not None
        return TreeObservation(
            text=text,
            done=done,
            reward=episode.reward if done else 0.0,
            outcome=episode.outcome,
        )

    @property
    def has_ended(self) -> bool:
        """Whether the session has played its latest game to the end."""
        return bool(self._episode and self._episode.outcome)

    @property
    def state(self) -> State:
        """The game's id and its number of steps."""
        return State(episode_id=self._id, step_count=len(self._episode.steps) if self._episode else 0)


def build_app(new_episode: NewEpisode, max_sessions: int) -> FastAPI:
    """Return OpenEnv's web app for these episodes, with HTTP routes that keep their sessions.

    OpenEnv's own make a new environment for each request, so no game could last a step. Here an
    `episode_id` names the session, and requests without one share a session.
    """
    session = partial(TreeEnvironment, new_episode)
    app: FastAPI = create_fastapi_app(session, TreeAction, TreeObservation, max_concurrent_envs=max_sessions)
    sessions: dict[str | None, TreeEnvironment] = {}
    app.router.routes[:] = [
        route for route in app.routes if getattr(route, "path", "") not in ("/reset", "/step", "/state")
    ]

    @app.post("/reset")
    async def reset(request: ResetRequest | None = None) -> ResetResponse:
        """Begin a game in the session that the request names, and return its first observation.

        If sessions run out, a finished one is dropped, or else the oldest.
        """
        request = request or ResetRequest()
        environment = sessions.pop(request.episode_id, None) or session()
        if len(sessions) >= max_sessions:
            ended = (key for key, other in sessions.items() if other.has_ended)
            del sessions[next(ended, next(iter(sessions)))]
        sessions[request.episode_id] = environment
        return ResetResponse(**serialize_observation(environment.reset(request.seed, request.episode_id)))

    @app.post("/step")
    async def step(request: StepRequest) -> StepResponse:
        """Play an action in the session that the request names, and return the next observation.

        The status is 409 if no game is under way, and 422 if the action is malformed.
        """
        environment = sessions.get(getattr(request, "episode_id", None)) or session()
        try:
            return StepResponse(**serialize_observation(environment.step(TreeAction(**request.action))))
        except ValueError as error:
            raise HTTPException(409 if isinstance(error, InputError) else 422, str(error)) from None

    @app.get("/state")
    async def state(episode_id: str | None = None) -> State:
        """Return the session's id and its number of steps."""
        return (sessions.get(episode_id) or session()).state

    return app
