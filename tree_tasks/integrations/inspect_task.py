"""The game as a task of Inspect AI, with the extra `inspect`: `inspect eval tree_tasks/search`."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.log import transcript
from inspect_ai.model import (
    ChatMessage,
    ChatMessageAssistant,
    ChatMessageSystem,
    ChatMessageTool,
    ChatMessageUser,
    GenerateConfig,
    ModelOutput,
    get_model,
)
from inspect_ai.model._generate_config import active_generate_config
from inspect_ai.scorer import Metric, SampleScore, Score, Scorer, Target, mean, metric, scorer, stderr
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.tool import ToolCall, ToolInfo
from inspect_ai.util import LimitExceededError

from tree_tasks.cli.flags import Parser, as_list
from tree_tasks.errors import require_at_most
from tree_tasks.game.episode import Episode
from tree_tasks.game.memory import ALL
from tree_tasks.game.mistakes import Lifetime, lifetime, survival
from tree_tasks.game.moves import UNSCORED, WON, Move, Outcome
from tree_tasks.game.searchers import path_efficiency
from tree_tasks.game.tasks import GOAL_LEFT_OUT, Stream, Task
from tree_tasks.interfaces import usual_interface
from tree_tasks.interfaces.loading import load_interface
from tree_tasks.sources.benchmark import Cell, Fingerprints
from tree_tasks.sources.options import TaskOptions
from tree_tasks.sources.records import task_record
from tree_tasks.sources.requested import RequestedEpisodes
from tree_tasks.storage.files import JsonObject
from tree_tasks.text import prompts, replies
from tree_tasks.text.replies import FailureCause, RequestError

MAX_LOGGED_NODES = 2000
"""A larger tree is left out of the log, which would hold it once for each sample."""


@inspect_ai.task
def search(
    examples: int = 0,
    rules_file: str | None = None,
    plain: bool = False,
    interface: str | None = None,
    **task_flags: object,
) -> inspect_ai.Task:
    """Return the game as Inspect's task. `task_flags` are those of `TaskOptions`, as `evaluate` has them.

    `plain` is for a model that cannot call tools. Inspect does not say what its model was trained on, so
    only the test goals are played by default.
    """
    require_at_most(prompts.MAX_EXAMPLES, examples=examples)
    argv = []
    for name, value in task_flags.items():  # Inspect leaves the numbers of a list as text.
        if value is True:
            argv.append(f"--{name}")
        elif value is False and name == "lenient":
            argv.append("--no-lenient")
        elif value is not None and value is not False:
            argv += [f"--{name}", *map(str, as_list(value))]
    options = TaskOptions(**Parser("tree-tasks evaluate").add_flags(TaskOptions).keywords(argv))
    requested = RequestedEpisodes(options, has_interface=bool(interface), held_out=True)
    shown = load_interface(interface or usual_interface(has_query=requested.has_queries))
    games = [(task, cell.memory) for (cell, _), task in requested.tasks()]

    def new_episode(number: int) -> Episode:
        """Return a new game of the sample with this id."""
        return requested.new_episode(*games[number - 1], Stream("play", options.seed, number)).default_to(
            shown
        )

    samples = [
        Sample(prompts.observation_text(new_episode(number), 0), id=number, metadata=_metadata(number, *game))
        for number, game in enumerate(games, 1)
    ]
    fingerprints = Fingerprints(requested.fixed(options.seed))
    scorers = [lasted() if options.is_horizon else reached_goal()]
    if requested.has_queries:
        scorers.append(spl())
    if options.lenient:
        scorers.append(slips())
    rules = prompts.read_rules(rules_file) if rules_file else None
    return inspect_ai.Task(
        samples,
        solver=play(new_episode, prompts.Briefing(examples, rules), plain),
        scorer=scorers,
        config=GenerateConfig(temperature=1.0),
        metadata={"task_fingerprint": fingerprints.overall(), "interface": shown.name},
    )


def _metadata(number: int, tree: Task, memory: str) -> JsonObject:
    """Return a sample's metadata: its number, depth and memory, the label of its row, and its task.

    The task is None if the tree is large or has no goal.
    """
    trees = Cell.of(tree).group or f"depth {tree.depth}"
    is_logged = len(tree.names) <= MAX_LOGGED_NODES and tree.goal != GOAL_LEFT_OUT
    return {
        "number": number,
        "depth": tree.depth,
        "trees": trees if memory == ALL else f"{trees}, {memory}",
        "memory": memory,
        "task": task_record(tree) if is_logged else None,
    }


@solver
def play(new_episode: Callable[[int], Episode], briefing: prompts.Briefing, plain: bool) -> Solver:
    """Return the solver that has Inspect's model play a sample's game, and records how it went."""

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        """Play the sample's game, and put its outcome, transcript and statistics into its metadata.

        Those are its actions up to the first mistake, its replies without a move, and its path efficiency.
        """
        episode = new_episode(state.sample_id)
        try:
            await _play_episode(episode, state, briefing, plain=plain)
        finally:  # One of Inspect's limits may end the sample here. What was played until then counts.
            outcome = episode.outcome or Outcome.CUT_SHORT
            state.metadata.update(
                lifetime=list(lifetime(episode.task, episode.steps, outcome, lenient=episode.lenient)),
                slips=sum(step.is_slip for step in episode.steps),
                outcome=str(outcome),
                efficiency=path_efficiency(episode.task, episode.actions, outcome),
                transcript=prompts.compact_transcript(episode),
            )
        return state

    return solve


async def _play_episode(
    episode: Episode, state: TaskState, briefing: prompts.Briefing, *, plain: bool
) -> None:
    """Have Inspect's model play the episode to its end. `state` keeps the whole chat, whatever is shown.

    A failed request counts as a move or an ending. A wrong key or setting, or a lack of credit, is raised.
    """
    model = get_model()
    tools = (
        [] if plain else [ToolInfo(**tool["function"]) for tool in episode.interface.tools(episode.task.k)]
    )
    users_limit = active_generate_config().max_tokens or model.config.max_tokens

    kept: dict[int, ChatMessageAssistant] = {}

    def shown() -> list[ChatMessage]:
        """Return the chat of the shown turns, with the `kept` reply of each turn that has one."""
        chat = prompts.conversation(episode, plain=plain, briefing=briefing)
        return _inspect_chat(prompts.without_markup(chat, episode.rules), episode, kept)

    state.messages = shown()
    while episode.outcome is None:
        try:
            state.output = await model.generate(shown(), tools)
            move = _read_output(state.output, episode)
        except Exception as error:  # Each provider has its own.
            failure = _request_error(error)
            if failure.cause is FailureCause.REFUSED:  # If this is refused too, a setting is at fault: raise.
                await model.generate("Say yes.", tools)
            move = failure.move(episode.interface, episode.view())
            state.output = ModelOutput.from_content(str(state.model), move.reply or "")
        first, reply = len(episode.steps), state.output.message
        episode.step(replies.excuse_default_limit(move, users_limit=users_limit))
        calls = reply.tool_calls or []
        state.messages.append(reply)
        for turn in range(first, len(episode.steps)):
            state.messages.append(_result(prompts.result_text(episode, turn), calls[turn - first :] or calls))
        # A reply goes back with any reasoning, but with its first move alone. Each further move is a turn.
        if not move.then:
            kept[first] = reply.model_copy(update={"tool_calls": calls[:1] or None})
        elif calls and (call := prompts.call_at(episode, first)):
            kept[first] = reply.model_copy(
                update={"tool_calls": [replace(calls[0], arguments=call.arguments)]}
            )


def _inspect_chat(
    chat: list[prompts.Message], episode: Episode, kept: Mapping[int, ChatMessageAssistant]
) -> list[ChatMessage]:
    """Return an episode's chat as Inspect's messages. The reply `kept` for a turn takes the place of ours."""
    roles = {"system": ChatMessageSystem, "user": ChatMessageUser}
    start = len(chat) - 2 * len(episode.shown_turns)
    messages = [roles[message["role"]](content=message["content"]) for message in chat[:start]]
    for turn, said, result in zip(episode.shown_turns, chat[start::2], chat[start + 1 :: 2], strict=True):
        calls = [
            ToolCall(call["id"], call["function"]["name"], call["function"]["arguments"])
            for call in said.get("tool_calls", ())
        ]
        reply = kept.get(turn) or ChatMessageAssistant(content=said["content"], tool_calls=calls or None)
        messages += [reply, _result(result["content"], reply.tool_calls)]
    return messages


def _result(text: str, calls: list[ToolCall] | None) -> ChatMessage:
    """Return a move's result as the answer to the first of the calls, or else as a user's message."""
    if not calls:
        return ChatMessageUser(content=text)
    return ChatMessageTool(content=text, tool_call_id=calls[0].id, function=calls[0].function)


def _read_output(output: ModelOutput, episode: Episode) -> Move:
    """Return the move in a model's output, or the failure that its stop reason shows."""
    finish = output.stop_reason
    if finish == "unknown":
        finish = next(_response_fields("finish_reason"), None)
    written = _response_fields("arguments")  # Inspect guesses at arguments that are not plain JSON.
    calls = [
        (call.function, next(written, None) or call.arguments) for call in output.message.tool_calls or ()
    ]
    endings = [finish, next(_response_fields("native_finish_reason"), None)]
    return replies.read_answer(endings, output.message.text, calls, episode.interface, episode.view())


def _response_fields(key: str) -> Iterator[object]:
    """Yield each value of a field in the provider's last raw response, which Inspect does not pass on."""
    call = next(event.call for event in reversed(transcript().events) if event.event == "model")
    waiting = [call.response if call else None]
    for value in waiting:
        if isinstance(value, dict) and key in value:
            yield value[key]
        elif isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value


def _request_error(error: BaseException) -> RequestError:
    """Return a provider's error as our own.

    A wrong key, an unknown model, a lack of credit or one of Inspect's limits is raised again.
    """
    if isinstance(error, LimitExceededError):
        raise error
    if attempt := getattr(error, "last_attempt", None):
        error = attempt.exception()
    error = error.__cause__ if hasattr(error, "provider_message") and error.__cause__ else error
    status, body = getattr(error, "status_code", None), getattr(error, "body", None)
    failure = RequestError(f"{body or ''} {error}", status, body)
    is_refused = status in (401, 403, 404) and failure.cause is not FailureCause.PROMPT_TOO_LONG
    if is_refused or failure.cause is FailureCause.NO_CREDIT:
        raise error
    return failure


def _scorer_of(measure: Callable[[JsonObject], float]) -> Scorer:
    """Return a scorer whose value is `measure` of a sample's metadata.

    A game that an endpoint's error ended, or that was cut short, is left unscored.
    """

    async def score(state: TaskState, target: Target) -> Score:
        """Score the sample's game, with its ending as the answer and its transcript as the explanation."""
        outcome = state.metadata.get("outcome", Outcome.CUT_SHORT)
        said = {"answer": outcome, "explanation": state.metadata.get("transcript")}
        return Score.unscored(**said) if outcome in UNSCORED else Score(value=measure(state.metadata), **said)

    return score


def _grouped(scores: list[SampleScore], key: str) -> dict[str, list[SampleScore]]:
    """Return the scores by their samples' value for a key of the metadata."""
    groups = defaultdict(list)
    for sample in scores:
        groups[sample.sample_metadata[key]].append(sample)
    return groups


def _is_unable(scores: list[SampleScore]) -> bool:
    """Return whether half of the scored games or more ended for want of a move."""
    endings = [sample.sample_metadata["outcome"] for sample in scores]
    scored = sum(ending not in UNSCORED for ending in endings)
    return 0 < scored <= 2 * endings.count(Outcome.UNABLE)


@metric(scores="unreduced")
def rates(name: str) -> Metric:
    """Return the metric of the mean score, under this `name` with its error, and for each kind of tree.

    A kind that the model was unable to play has only `unable`, and there is then no overall mean either.
    """

    def estimate(scores: list[SampleScore]) -> dict[str, float]:
        """Return the means. The epochs of one sample count as one in the standard error."""
        overall = {name: mean()(scores), "stderr": stderr(cluster="number")(scores)}
        by_trees = {}
        for trees, games in _grouped(scores, "trees").items():
            if _is_unable(games):
                overall.clear()
                by_trees[f"{trees} unable"] = 1
            else:
                by_trees[trees] = mean()(games)
        return overall | by_trees

    return estimate


@scorer(metrics=[rates("accuracy")])
def reached_goal() -> Scorer:
    """Return the scorer that gives 1 for reaching the goal, or for searching all of a tree without one."""
    return _scorer_of(lambda game: float(game["outcome"] in WON))


@scorer(metrics=[rates("mean")])
def spl() -> Scorer:
    """Return the scorer that gives the shortest path over the path taken, or 0 for a missed goal."""
    return _scorer_of(lambda game: game["efficiency"])


@scorer(metrics=[mean()])
def slips() -> Scorer:
    """Return the scorer that counts a game's replies that were no move."""
    return _scorer_of(lambda game: game["slips"])


@metric(scores="unreduced")  # Each epoch is an episode of its own.
def horizon() -> Metric:
    """Return the metric of the median number of actions before a mistake, with its interval.

    `more_than` is 1 if the model outlasted the games. An interval without an upper end has no `high`.
    A model that was unable to play half its games or more has only `unable`. A limited memory's name stands
    in front of each of its numbers.
    """

    def estimate(scores: list[SampleScore]) -> dict[str, int]:
        """Return the median number of actions before a mistake under each memory, with its interval."""
        numbers = {}
        for memory, games in _grouped(scores, "memory").items():
            prefix = "" if memory == ALL else f"{memory} "
            if _is_unable(games):
                numbers[f"{prefix}unable"] = 1
                continue
            _, median = survival(Lifetime(*game.sample_metadata["lifetime"]) for game in games)
            numbers |= {prefix + name: int(value) for name, value in median.items() if isinstance(value, int)}
        return numbers

    return estimate


@scorer(metrics=[horizon()])
def lasted() -> Scorer:
    """Return the scorer that counts the actions up to the first mistake."""

    async def score(state: TaskState, target: Target) -> Score:
        """Score the sample by its actions up to the first mistake. An outage at the start is unscored."""
        actions, mistake, _ = Lifetime(*state.metadata.get("lifetime", (0, None)))
        outcome = state.metadata.get("outcome", Outcome.CUT_SHORT)
        if outcome in UNSCORED and not actions:
            return Score.unscored(answer=outcome)
        return Score(value=actions, answer=mistake or outcome)

    return score
