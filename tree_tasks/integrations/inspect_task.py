"""The game as a task of Inspect AI, with the extra `inspect`: `inspect eval tree_tasks/search`."""

from collections.abc import Callable

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.log import transcript
from inspect_ai.model import (
    ChatMessageSystem,
    ChatMessageTool,
    ChatMessageUser,
    GenerateConfig,
    ModelOutput,
    get_model,
)
from inspect_ai.model._generate_config import active_generate_config
from inspect_ai.scorer import (
    Metric,
    SampleScore,
    Score,
    Scorer,
    Target,
    accuracy,
    grouped,
    mean,
    metric,
    scorer,
    stderr,
)
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.tool import ToolInfo
from inspect_ai.util import LimitExceededError

from tree_tasks.cli.flags import Parser, as_list
from tree_tasks.errors import first_line, require_at_most
from tree_tasks.game.episode import Episode, load_environment
from tree_tasks.game.mistakes import Lifetime, lifetime, survival
from tree_tasks.game.moves import UNSCORED, Move, Outcome
from tree_tasks.game.searchers import path_efficiency
from tree_tasks.game.tasks import Stream, Task
from tree_tasks.interfaces import usual_interface
from tree_tasks.interfaces.loading import load_interface
from tree_tasks.sources.benchmark import HORIZON, Cell, Fingerprints
from tree_tasks.sources.options import TaskOptions
from tree_tasks.sources.records import task_record
from tree_tasks.storage.files import JsonObject
from tree_tasks.text import prompts, replies
from tree_tasks.text.replies import FailureCause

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
        elif value is not None and value is not False:
            argv += [f"--{name}", *map(str, as_list(value))]
    options = TaskOptions(**Parser("tree-tasks evaluate").add_flags(TaskOptions).keywords(argv))
    source = options.source(has_interface=bool(interface), held_out=True)
    trees = list(source.fixed(options.episodes, options.seed))
    fingerprints = Fingerprints(trees)
    options.check_found(fingerprints.counts)
    has_query = any(tree.query for tree in trees)
    shown = load_interface(interface or usual_interface(has_query=has_query).name)
    environment = load_environment(options.environment)

    def new_episode(number: int) -> Episode:
        """Return a new game of the sample with this id."""
        tree, stream = trees[number - 1], Stream("play", options.seed, number)
        episode = environment(tree, stream, lenient=options.lenient, step_limit=options.step_limit)
        episode.ends_at_mistake |= options.benchmark == HORIZON
        return episode.default_to(source.interface_of(tree) or shown)

    samples = [
        Sample(prompts.observation_text(new_episode(number), 0), id=number, metadata=_metadata(tree))
        for number, tree in enumerate(trees, 1)
    ]
    scorers = [lasted() if options.benchmark == HORIZON else reached_goal()]
    if has_query:
        scorers.append(spl())
    rules = prompts.read_rules(rules_file) if rules_file else None
    return inspect_ai.Task(
        samples,
        solver=play(new_episode, prompts.Briefing(examples, rules), plain),
        scorer=scorers,
        config=GenerateConfig(temperature=1.0),
        metadata={"task_fingerprint": fingerprints.overall(), "interface": shown.name},
    )


def _metadata(tree: Task) -> JsonObject:
    """Return a sample's metadata: its row, and its task unless the tree is large."""
    return {
        "depth": tree.depth,
        "trees": Cell.of(tree).group or f"depth {tree.depth}",
        "task": task_record(tree) if len(tree.names) <= MAX_LOGGED_NODES else None,
    }


@solver
def play(new_episode: Callable[[int], Episode], briefing: prompts.Briefing, plain: bool) -> Solver:
    """Return the solver that has Inspect's model play a sample's game, and records how it went."""

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        """Play the sample's game, and put its outcome and measures into the sample's metadata."""
        episode = new_episode(state.sample_id)
        try:
            await _play_episode(episode, state, briefing, plain=plain)
        finally:  # One of Inspect's limits may end the sample here. What was played until then counts.
            outcome = episode.outcome or Outcome.CUT_SHORT
            state.metadata.update(
                lifetime=list(lifetime(episode.task, episode.steps, outcome)),
                outcome=str(outcome),
                efficiency=path_efficiency(episode.task, len(episode.steps), outcome),
                transcript=prompts.compact_transcript(episode),
            )
        return state

    return solve


async def _play_episode(
    episode: Episode, state: TaskState, briefing: prompts.Briefing, *, plain: bool
) -> None:
    """Have Inspect's model play the episode to its end, with the chat kept in `state`."""
    model = get_model()
    tools = (
        [] if plain else [ToolInfo(**tool["function"]) for tool in episode.interface.tools(episode.task.k)]
    )
    users_limit = active_generate_config().max_tokens or model.config.max_tokens

    def shown() -> list[prompts.Message]:
        """Return the chat so far, as a server gets it."""
        return prompts.without_markup(
            prompts.conversation(episode, plain=plain, briefing=briefing), episode.rules
        )

    roles = {"system": ChatMessageSystem, "user": ChatMessageUser}
    state.messages = [roles[message["role"]](content=message["content"]) for message in shown()]
    while episode.outcome is None:
        try:
            state.output = await model.generate(state.messages, tools)
            move = _read_output(state.output, episode)
        except Exception as error:  # Each provider has its own.
            cause, said, attempt = _classify_failure(error)
            if cause is FailureCause.REFUSED:  # If this is refused too, a setting is at fault: raise.
                await model.generate("Say yes.", tools)
            move = replies.move_after_failure(cause, said, attempt, episode.interface, episode.view())
            state.output = ModelOutput.from_content(str(state.model), move.reply or "")
        episode.step(replies.excuse_default_limit(move, users_limit=users_limit))
        # The reply goes back as it came, with any reasoning, but only its first call is run.
        calls, result = (state.output.message.tool_calls or [])[:1], shown()[-1]["content"]
        state.messages.append(state.output.message.model_copy(update={"tool_calls": calls or None}))
        state.messages.append(
            ChatMessageTool(content=result, tool_call_id=calls[0].id, function=calls[0].function)
            if calls
            else ChatMessageUser(content=result)
        )


def _read_output(output: ModelOutput, episode: Episode) -> Move:
    """Return the move in a model's output, or the failure that its stop reason shows."""
    finish = output.stop_reason if output.stop_reason != "unknown" else _response_field("finish_reason")
    call = None
    if calls := output.message.tool_calls:  # Inspect guesses at arguments that are not plain JSON.
        call = calls[0].function, _response_field("arguments") or calls[0].arguments
    endings = [finish, _response_field("native_finish_reason")]
    return replies.read_answer(
        endings, output.message.text, [call] if call else [], episode.interface, episode.view()
    )


def _response_field(key: str) -> object:
    """Search the provider's last raw response for a field that Inspect does not pass on."""
    call = next(event.call for event in reversed(transcript().events) if event.event == "model")
    waiting = [call.response if call else None]
    for value in waiting:
        if isinstance(value, dict) and key in value:
            return value[key]
        if isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value
    return None


def _classify_failure(error: BaseException) -> tuple[FailureCause, str, str]:
    """Return an error's cause, its message, and what the model wrote.

    A wrong key, a lack of credit or one of Inspect's limits is raised again.
    """
    if isinstance(error, LimitExceededError):
        raise error
    if attempt := getattr(error, "last_attempt", None):
        error = attempt.exception()
    error = error.__cause__ if hasattr(error, "provider_message") and error.__cause__ else error
    status, body = getattr(error, "status_code", None), getattr(error, "body", None)
    cause = replies.failure_cause(status, f"{body} {error}")
    if cause is FailureCause.NO_CREDIT or (
        status in (401, 403, 404) and cause is not FailureCause.PROMPT_TOO_LONG
    ):
        raise error
    attempt = body.get("failed_generation") if isinstance(body, dict) else None
    return cause, first_line(error), str(attempt or "")


def _scorer_of(measure: Callable[[JsonObject], float]) -> Scorer:
    """Return a scorer that applies a measure to a sample's metadata. Outages and limits are left unscored."""

    async def score(state: TaskState, target: Target) -> Score:
        """Score the sample's game, with its ending as the answer and its transcript as the explanation."""
        outcome = state.metadata.get("outcome", Outcome.CUT_SHORT)
        said = {"answer": outcome, "explanation": state.metadata.get("transcript")}
        return Score.unscored(**said) if outcome in UNSCORED else Score(value=measure(state.metadata), **said)

    return score


@scorer(metrics=[accuracy(), stderr(), grouped(accuracy(), "trees", all=False)])
def reached_goal() -> Scorer:
    """Return the scorer that gives 1 for reaching the goal."""
    return _scorer_of(lambda game: float(game["outcome"] == Outcome.GOAL))


@scorer(metrics=[mean(), stderr(), grouped(mean(), "trees", all=False)])
def spl() -> Scorer:
    """Return the scorer that gives the shortest path over the path taken, or 0 for a missed goal."""
    return _scorer_of(lambda game: game["efficiency"])


@metric(scores="unreduced")  # Each epoch is an episode of its own.
def horizon() -> Metric:
    """Return the metric of the median number of actions before a mistake, with its interval.

    `more_than` is 1 if the model outlasted the games. An interval without an upper end has no `high`.
    """

    def estimate(scores: list[SampleScore]) -> dict[str, object]:
        """Return the horizon of these samples, and the bounds of its interval."""
        _, median = survival(Lifetime(*sample.sample_metadata["lifetime"]) for sample in scores)
        return {name: int(value) for name, value in median.items() if isinstance(value, int)}

    return estimate


@scorer(metrics=[horizon()])
def lasted() -> Scorer:
    """Return the scorer that counts the actions up to the first mistake."""

    async def score(state: TaskState, target: Target) -> Score:
        """Score the sample by its actions up to the first mistake. A game without a move is unscored."""
        actions, mistake = state.metadata.get("lifetime", (0, None))
        if not (actions or mistake):
            return Score.unscored(answer=state.metadata.get("outcome", Outcome.CUT_SHORT))
        return Score(value=actions, answer=mistake or state.metadata["outcome"])

    return score
