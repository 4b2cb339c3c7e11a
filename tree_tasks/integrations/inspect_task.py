"""The game as a task of Inspect AI, with the extra `inspect`: `inspect eval tree_tasks/search`."""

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
from inspect_ai.scorer import (
    Metric,
    SampleScore,
    Score,
    Scorer,
    Target,
    accuracy,
    grouped,
    metric,
    scorer,
    stderr,
)
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.tool import ToolInfo
from inspect_ai.util import LimitExceededError

from tree_tasks.errors import InputError, first_line, require_at_least, require_at_most, require_one_of
from tree_tasks.game.episode import Episode, Move, Outcome
from tree_tasks.game.horizon import Lifetime, lifetime, survival
from tree_tasks.game.tasks import NAME_POOL
from tree_tasks.interfaces import Interface, View, load_interface
from tree_tasks.sources.benchmark import (
    HORIZON,
    HORIZON_DEPTH,
    HORIZON_GAMES,
    HORIZON_STEPS,
    SPLIT_SIZES,
    Fingerprints,
    draw_tasks,
    families_of,
)
from tree_tasks.sources.records import task_from_record, task_record
from tree_tasks.text.faults import BROKEN_FINISH, Cause, cause_of, move_after
from tree_tasks.text.messages import Message, compact_transcript
from tree_tasks.text.prompts import MAX_EXAMPLES, Briefing, conversation, read_rules, without_markup
from tree_tasks.text.replies import read_call, read_reply

DEPTHS = [1, 2, 3]


@task
def search(
    depths: int | list[int] = DEPTHS,
    episodes: int | None = None,
    k: int = 3,
    shape: str = "perfect",
    seed: int = 0,
    lenient: bool = False,
    examples: int = 0,
    rules_file: str | None = None,
    plain: bool = False,
    interface: str = "updown",
    benchmark: str | None = None,
    step_limit: int | None = None,
) -> Task:
    """The arguments are those of `tree-tasks evaluate`. `plain` is for a model that cannot call tools."""
    if benchmark:
        require_one_of((HORIZON,), benchmark=benchmark)
        if (depths, k, shape, lenient) != (DEPTHS, 3, "perfect", False):
            raise InputError(f"the benchmark {benchmark} has its own depth, k, shape and rules.")
        depths, step_limit = HORIZON_DEPTH, step_limit or HORIZON_STEPS
    if episodes is None:
        episodes = HORIZON_GAMES if benchmark else SPLIT_SIZES["test"]
    require_at_least(1, episodes=episodes, step_limit=step_limit)
    require_at_most(100_000, episodes=episodes)
    require_at_most(MAX_EXAMPLES, examples=examples)
    chosen = [int(depth) for depth in (depths if isinstance(depths, list) else [depths])]
    trees = list(draw_tasks(families_of(chosen, shape, k, None, NAME_POOL), episodes, seed, "test"))
    shown = load_interface(interface)
    samples = [
        Sample(
            shown.show(View.of(Episode(tree))),
            id=index + 1,
            metadata={"depth": tree.depth, "task": task_record(tree)},
        )
        for index, tree in enumerate(trees)
    ]
    return Task(
        samples,
        solver=play(
            lenient,
            plain,
            examples,
            rules_file and read_rules(rules_file),
            interface,
            step_limit,
            bool(benchmark),
        ),
        scorer=lasted() if benchmark else reached_goal(),
        config=GenerateConfig(temperature=1.0, max_tokens=256),
        metadata={"task_fingerprint": Fingerprints(trees).overall(), "interface": shown.name},
    )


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
    briefing = Briefing(load_interface(interface), examples, rules)

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        episode = Episode(task_from_record(state.metadata["task"]), lenient=lenient, step_limit=step_limit)
        episode.ends_at_mistake = horizon
        tools = (
            []
            if plain
            else [ToolInfo(**each["function"]) for each in briefing.interface.tools(episode.task.k)]
        )

        def shown() -> list[Message]:
            return without_markup(conversation(episode, plain=plain, briefing=briefing))

        roles = {"system": ChatMessageSystem, "user": ChatMessageUser}
        state.messages = [roles[each["role"]](content=each["content"]) for each in shown()]
        while episode.outcome is None:
            view = View.of(episode)
            try:
                state.output = await get_model().generate(state.messages, tools)
                move = _move(state.output, briefing.interface, view)
            except Exception as error:  # Each provider has its own.
                move = _move_after(error, briefing.interface, view)
                state.output = ModelOutput.from_content(str(state.model), move.reply or "")
            episode.step(move)
            # The reply goes back as it came, with any reasoning, but only its first call is run.
            calls, result = (state.output.message.tool_calls or [])[:1], shown()[-1]["content"]
            state.messages.append(state.output.message.model_copy(update={"tool_calls": calls or None}))
            state.messages.append(
                ChatMessageTool(content=result, tool_call_id=calls[0].id, function=calls[0].function)
                if calls
                else ChatMessageUser(content=result)
            )
        nodes, errors = [step.node for step in episode.steps], [step.error for step in episode.steps]
        actions = [step.move.action for step in episode.steps]
        state.metadata.update(
            lifetime=list(lifetime(episode.task.parents, actions, nodes, errors, str(episode.outcome))),
            outcome=str(episode.outcome),
            transcript=compact_transcript(episode, interface=briefing.interface),
        )
        return state

    return solve


def _move(output: ModelOutput, interface: Interface, view: View) -> Move:
    if output.stop_reason == "model_length":
        return Move(None, Outcome.CONTEXT_FULL)
    finish = output.stop_reason if output.stop_reason != "unknown" else _raw("finish_reason")
    if BROKEN_FINISH.search(str(finish)):
        return move_after(cause_of(502, str(finish)), f"the reply ended with {finish}", "", interface, view)
    cut_off = output.stop_reason == "max_tokens"
    if calls := output.message.tool_calls:
        arguments = _raw("arguments") if calls[0].parse_error else calls[0].arguments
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


def _move_after(error: BaseException, interface: Interface, view: View) -> Move:
    """A wrong key, no credit, or one of Inspect's own limits is raised again."""
    if isinstance(error, LimitExceededError):
        raise error
    if attempt := getattr(error, "last_attempt", None):
        error = attempt.exception()
    error = error.__cause__ if hasattr(error, "provider_message") and error.__cause__ else error
    status, body = getattr(error, "status_code", None), getattr(error, "body", None)
    if (cause := cause_of(status, f"{body} {error}")) is Cause.NO_CREDIT or status in (401, 403, 404):
        raise error
    attempt = body.get("failed_generation") if isinstance(body, dict) else None
    return move_after(cause, first_line(error), str(attempt or ""), interface, view)


@scorer(
    metrics=[
        accuracy(),
        stderr(),
        grouped(accuracy(), "depth", all=False, name_template="depth {group_name}"),
    ]
)
def reached_goal() -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        outcome = state.metadata.get("outcome", "stopped by a limit")
        said = {"answer": outcome, "explanation": state.metadata.get("transcript")}
        if outcome == Outcome.ENDPOINT_ERROR:
            return Score.unscored(**said)
        return Score(value=float(outcome == Outcome.GOAL), **said)

    return score


@metric
def horizon() -> Metric:
    """`more_than` is 1 if the model outlasted the games. An interval without an upper end has no `high`."""

    def estimate(scores: list[SampleScore]) -> dict[str, object]:
        _, found = survival(Lifetime(*each.score.metadata["lifetime"]) for each in scores)
        return {name: int(value) for name, value in found.items() if isinstance(value, int)}

    return estimate


@scorer(metrics=[horizon()])
def lasted() -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        if "lifetime" not in state.metadata:
            return Score.unscored(answer="stopped by a limit")
        actions, mistake = state.metadata["lifetime"]
        return Score(
            value=actions,
            answer=mistake or state.metadata["outcome"],
            metadata={"lifetime": [actions, mistake]},
        )

    return score
