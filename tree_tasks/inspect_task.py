"""The game as a task of Inspect AI, with the extra `inspect`: `inspect eval tree_tasks/search`."""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import (
    ChatMessageSystem,
    ChatMessageTool,
    ChatMessageUser,
    GenerateConfig,
    ModelOutput,
    get_model,
)
from inspect_ai.scorer import Score, Scorer, Target, accuracy, grouped, scorer, stderr
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.tool import ToolInfo

from tree_tasks import benchmark
from tree_tasks.errors import require_at_least, require_at_most
from tree_tasks.interfaces import Interface, View, load_interface
from tree_tasks.rules import Episode, Move, Outcome
from tree_tasks.sources.records import task_from_record, task_record
from tree_tasks.tasks import NAME_POOL
from tree_tasks.text.messages import Message, compact_transcript
from tree_tasks.text.prompts import MAX_EXAMPLES, Briefing, conversation, read_rules, without_markup
from tree_tasks.text.replies import read_call, read_reply


@task
def search(
    depths: int | list[int] = [1, 2, 3],  # noqa: B006 - never changed
    episodes: int = benchmark.SPLIT_SIZES["test"],
    k: int = 3,
    shape: str = "perfect",
    seed: int = 0,
    lenient: bool = False,
    examples: int = 0,
    rules_file: str | None = None,
    plain: bool = False,
    interface: str = "updown",
) -> Task:
    """The arguments are those of `tree-tasks evaluate`. `plain` is for a model that cannot call tools."""
    require_at_least(1, episodes=episodes)
    require_at_most(100_000, episodes=episodes)
    require_at_most(MAX_EXAMPLES, examples=examples)
    chosen = [int(depth) for depth in (depths if isinstance(depths, list) else [depths])]
    trees = list(
        benchmark.draw_tasks(benchmark.families_of(chosen, shape, k, None, NAME_POOL), episodes, seed, "test")
    )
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
        solver=play(lenient, plain, examples, rules_file and read_rules(rules_file), interface),
        scorer=reached_goal(),
        config=GenerateConfig(temperature=1.0, max_tokens=256),
        metadata={"task_fingerprint": benchmark.Fingerprints(trees).overall(), "interface": shown.name},
    )


@solver
def play(lenient: bool, plain: bool, examples: int, rules: str | None, interface: str) -> Solver:
    briefing = Briefing(load_interface(interface), examples, rules)

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        episode = Episode(task_from_record(state.metadata["task"]), lenient=lenient)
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
            state.output = await get_model().generate(state.messages, tools)
            episode.step(_move(state.output, briefing.interface, View.of(episode)))
            # The reply goes back as it came, with any reasoning, but only its first call is run.
            calls, result = (state.output.message.tool_calls or [])[:1], shown()[-1]["content"]
            state.messages.append(state.output.message.model_copy(update={"tool_calls": calls or None}))
            state.messages.append(
                ChatMessageTool(content=result, tool_call_id=calls[0].id, function=calls[0].function)
                if calls
                else ChatMessageUser(content=result)
            )
        state.metadata.update(
            outcome=str(episode.outcome), transcript=compact_transcript(episode, interface=briefing.interface)
        )
        return state

    return solve


def _move(output: ModelOutput, interface: Interface, view: View) -> Move:
    if output.stop_reason == "model_length":
        return Move(None, Outcome.CONTEXT_FULL)
    if output.stop_reason == "content_filter":
        raise RuntimeError("the provider's content filter stopped the reply.")
    cut_off = output.stop_reason == "max_tokens"
    if calls := output.message.tool_calls:
        return read_call(calls[0].function, calls[0].arguments, interface, view, cut_off=cut_off)
    return read_reply(output.message.text, interface, view, cut_off=cut_off)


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
        return Score(
            value=float(outcome == Outcome.GOAL), answer=outcome, explanation=state.metadata.get("transcript")
        )

    return score
