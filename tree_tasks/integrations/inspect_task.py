"""The game as a task of Inspect AI, with the extra `inspect`: `inspect eval tree_tasks/search`."""

from typing import TypeVar

from inspect_ai import Task, task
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

from tree_tasks.errors import first_line, require_at_least, require_at_most, require_one_of
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import UNSCORED, Move, Outcome
from tree_tasks.game.searchers import Lifetime, lifetime, path_efficiency, survival
from tree_tasks.game.tasks import Task as Tree
from tree_tasks.interfaces import Interface, View, usual_interface
from tree_tasks.interfaces.loading import load_interface
from tree_tasks.sources.benchmark import (
    FIND,
    HORIZON,
    HORIZON_GAMES,
    HORIZON_STEPS,
    Cell,
    Fingerprints,
)
from tree_tasks.sources.named import source_of
from tree_tasks.sources.picking import TaskOptions
from tree_tasks.sources.records import task_from_record, task_record
from tree_tasks.storage.files import JsonObject
from tree_tasks.text.calls import read_call
from tree_tasks.text.prompts import (
    MAX_EXAMPLES,
    Briefing,
    Message,
    compact_transcript,
    conversation,
    observation_text,
    read_rules,
    without_markup,
)
from tree_tasks.text.replies import BROKEN_FINISH, Cause, cause_of, move_after, read_reply, unless_our_limit

T = TypeVar("T")
_TREES: dict[str, Tree] = {}
"""By id. A large hierarchy stays here, so that the log does not hold it once for each sample."""
MAX_LOGGED_NODES = 2000


@task
def search(
    depths: int | list[int] | None = None,
    episodes: int | None = None,
    k: int | None = None,
    shape: str | None = None,
    seed: int = 0,
    lenient: bool = False,
    examples: int = 0,
    rules_file: str | None = None,
    plain: bool = False,
    interface: str | None = None,
    benchmark: str | None = None,
    step_limit: int | None = None,
    tasks: str | None = None,
    queries: str | None = None,
    cut: list[int] | None = None,
    hierarchies: str | list[str] | None = None,
    tiers: str | list[str] | None = None,
) -> Task:
    """The arguments are those of `tree-tasks evaluate`. `plain` is for a model that cannot call tools."""
    require_one_of((HORIZON, FIND), benchmark=benchmark or HORIZON)
    is_horizon = benchmark == HORIZON
    if is_horizon:
        step_limit = step_limit or HORIZON_STEPS
        episodes = HORIZON_GAMES if episodes is None else episodes
    require_at_least(1, episodes=episodes, step_limit=step_limit)
    require_at_most(100_000, episodes=episodes)
    require_at_most(MAX_EXAMPLES, examples=examples)
    chosen = [int(depth) for depth in _listed(depths)]
    options = TaskOptions(tasks, chosen, _listed(shape), k, queries=queries, cut=cut)
    source = source_of(
        benchmark, options, lenient=lenient, hierarchies=_listed(hierarchies), tiers=_listed(tiers)
    )
    trees = list(source.fixed(episodes, seed))
    options.check_found(Fingerprints(trees).counts, episodes)
    has_query = any(tree.query for tree in trees)
    interface = interface or usual_interface(has_query=has_query).name
    shown = load_interface(interface)
    samples = [
        Sample(observation_text(Episode(tree, interface=shown), 0), id=index + 1, metadata=_metadata(tree))
        for index, tree in enumerate(trees)
    ]
    scorers = [lasted()] if is_horizon else [reached_goal(), spl()] if has_query else [reached_goal()]
    return Task(
        samples,
        solver=play(
            lenient,
            plain,
            examples,
            rules_file and read_rules(rules_file),
            interface,
            step_limit,
            is_horizon,
        ),
        scorer=scorers,
        config=GenerateConfig(temperature=1.0),
        metadata={"task_fingerprint": Fingerprints(trees).overall(), "interface": shown.name},
    )


def _listed(value: T | list[T] | None) -> list[T]:
    """Inspect gives a list only where an argument has a comma."""
    return value if isinstance(value, list) else [] if value is None else [value]


def _metadata(tree: Tree) -> JsonObject:
    row = {"depth": tree.depth, "trees": Cell.of(tree).group or f"depth {tree.depth}"}
    if len(tree.names) <= MAX_LOGGED_NODES:
        return row | {"task": task_record(tree)}
    _TREES[tree.tree_id] = tree
    return row | {"tree": tree.tree_id, "goal": tree.goal, "query": tree.query}


def _task_of(metadata: JsonObject) -> Tree:
    if "task" in metadata:
        return task_from_record(metadata["task"])
    return _TREES[metadata["tree"]].with_goal(metadata["goal"], metadata["query"])


@solver
def play(
    lenient: bool,
    plain: bool,
    examples: int,
    rules: str | None,
    interface: str,
    step_limit: int | None,
    horizon: bool,
) -> Solver:
    briefing = Briefing(examples, rules)
    wording = load_interface(interface)

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        tree = _task_of(state.metadata)
        episode = Episode(tree, lenient=lenient, step_limit=step_limit, interface=wording)
        episode.ends_at_mistake = horizon
        try:
            await _play(episode, state, briefing, plain=plain)
        finally:  # One of Inspect's limits may end the sample here. What was played until then counts.
            outcome = episode.outcome or Outcome.CUT_SHORT
            state.metadata.update(
                lifetime=list(lifetime(tree, episode.steps, outcome)),
                outcome=str(outcome),
                efficiency=path_efficiency(tree, len(episode.steps), outcome),
                transcript=compact_transcript(episode),
            )
        return state

    return solve


async def _play(episode: Episode, state: TaskState, briefing: Briefing, *, plain: bool) -> None:
    interface = episode.interface
    model = get_model()
    tools = [] if plain else [ToolInfo(**tool["function"]) for tool in interface.tools(episode.task.k)]
    users_limit = active_generate_config().max_tokens or model.config.max_tokens

    def shown() -> list[Message]:
        return without_markup(conversation(episode, plain=plain, briefing=briefing), episode.rules)

    roles = {"system": ChatMessageSystem, "user": ChatMessageUser}
    state.messages = [roles[message["role"]](content=message["content"]) for message in shown()]
    while episode.outcome is None:
        try:
            state.output = await model.generate(state.messages, tools)
            move = _move(state.output, interface, episode.view())
        except Exception as error:  # Each provider has its own.
            cause, said, attempt = _failure(error)
            if cause is Cause.REFUSED:  # If even this is refused, a setting is at fault, and that is raised.
                await model.generate("Say yes.", tools)
            move = move_after(cause, said, attempt, interface, episode.view())
            state.output = ModelOutput.from_content(str(state.model), move.reply or "")
        episode.step(unless_our_limit(move, users_limit=users_limit))
        # The reply goes back as it came, with any reasoning, but only its first call is run.
        calls, result = (state.output.message.tool_calls or [])[:1], shown()[-1]["content"]
        state.messages.append(state.output.message.model_copy(update={"tool_calls": calls or None}))
        state.messages.append(
            ChatMessageTool(content=result, tool_call_id=calls[0].id, function=calls[0].function)
            if calls
            else ChatMessageUser(content=result)
        )


def _move(output: ModelOutput, interface: Interface, view: View) -> Move:
    if output.stop_reason == "model_length":
        return Move(None, Outcome.CONTEXT_FULL)
    finish = output.stop_reason if output.stop_reason != "unknown" else _raw("finish_reason")
    if BROKEN_FINISH.search(str(finish)):
        return move_after(cause_of(502, str(finish)), f"the reply ended with {finish}", "", interface, view)
    cut_off = output.stop_reason == "max_tokens"
    if calls := output.message.tool_calls:
        arguments = _raw("arguments") or calls[0].arguments  # Inspect guesses at what is not plain JSON.
        return read_call(calls[0].function, arguments, interface, view, cut_off=cut_off)
    return read_reply(output.message.text, interface, view, cut_off=cut_off)


def _raw(key: str) -> object:
    """That field of the provider's last response, which Inspect does not pass on."""
    call = next(event.call for event in reversed(transcript().events) if event.event == "model")
    waiting = [call.response if call else None]
    for value in waiting:
        if isinstance(value, dict) and key in value:
            return value[key]
        waiting += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return None


def _failure(error: BaseException) -> tuple[Cause, str, str]:
    """Its cause, its words, and what the model wrote. A wrong key, no credit or a limit is raised again."""
    if isinstance(error, LimitExceededError):
        raise error
    if attempt := getattr(error, "last_attempt", None):
        error = attempt.exception()
    error = error.__cause__ if hasattr(error, "provider_message") and error.__cause__ else error
    status, body = getattr(error, "status_code", None), getattr(error, "body", None)
    cause = cause_of(status, f"{body} {error}")
    if cause is Cause.NO_CREDIT or (status in (401, 403, 404) and cause is not Cause.PROMPT_TOO_LONG):
        raise error
    attempt = body.get("failed_generation") if isinstance(body, dict) else None
    return cause, first_line(error), str(attempt or "")


@scorer(metrics=[accuracy(), stderr(), grouped(accuracy(), "trees", all=False)])
def reached_goal() -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        outcome = state.metadata.get("outcome", Outcome.CUT_SHORT)
        said = {"answer": outcome, "explanation": state.metadata.get("transcript")}
        if outcome in UNSCORED:
            return Score.unscored(**said)
        return Score(value=float(outcome == Outcome.GOAL), **said)

    return score


@scorer(metrics=[mean(), stderr(), grouped(mean(), "trees", all=False)])
def spl() -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        if (outcome := state.metadata.get("outcome", Outcome.CUT_SHORT)) in UNSCORED:
            return Score.unscored(answer=outcome)
        return Score(value=state.metadata["efficiency"], answer=outcome)

    return score


@metric(scores="unreduced")  # Each epoch is an episode of its own.
def horizon() -> Metric:
    """`more_than` is 1 if the model outlasted the games. An interval without an upper end has no `high`."""

    def estimate(scores: list[SampleScore]) -> dict[str, object]:
        _, found = survival(Lifetime(*each.score.metadata["lifetime"]) for each in scores)
        return {name: int(value) for name, value in found.items() if isinstance(value, int)}

    return estimate


@scorer(metrics=[horizon()])
def lasted() -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        actions, mistake = state.metadata.get("lifetime", (0, None))
        if not (actions or mistake):
            return Score.unscored(answer=state.metadata.get("outcome", Outcome.CUT_SHORT))
        return Score(
            value=actions,
            answer=mistake or state.metadata["outcome"],
            metadata={"lifetime": [actions, mistake]},
        )

    return score
