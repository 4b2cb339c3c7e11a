"""`tree-tasks play`: a person plays in the terminal, or watches a model."""

import sys
import time
from argparse import Namespace

from rich.tree import Tree

from agents.loading import load_agent
from agents.options import MODEL_HELP, AgentOptions, add_agent_flags, agent_flags
from agents.rollouts import Act, turns
from tree_tasks.cli.flags import Parser, add_own_task_flags, add_tree_flags
from tree_tasks.cli.terminal import console, say
from tree_tasks.errors import InputError, require_at_least
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import UP, Move, Outcome
from tree_tasks.game.searchers import dfs_actions
from tree_tasks.game.streams import Stream
from tree_tasks.game.tasks import Task
from tree_tasks.game.variants import ENVIRONMENT_HELP, load_environment
from tree_tasks.interfaces.loading import load_interface
from tree_tasks.sources.benchmark import families_of
from tree_tasks.sources.cuts import Cut, Cutter
from tree_tasks.sources.picking import TaskOptions
from tree_tasks.sources.records import checked_query, goal_named
from tree_tasks.sources.task_files import read_tree
from tree_tasks.text.messages import move_text, observation_text, result_text
from tree_tasks.text.prompts import instructions
from tree_tasks.text.replies import read_reply

MAX_DRAWN_NODES = 150
UNKNOWN_GOAL = -1
STEPS_WITHOUT_GOAL = 12


def main(argv: list[str]) -> int:
    parser = Parser(
        "tree-tasks play",
        description="Play one game, or watch a model play it.",
        example="--model bundled --depth 3",
    )
    parser.add_argument("--model", help=f"{MODEL_HELP}; leave it out to play yourself")
    parser.add_argument("--depth", type=int, default=2, help="of the tree (default 2)")
    trees = add_tree_flags(parser, several_shapes=False)
    add_own_task_flags(trees)
    trees.add_argument("--query", help="what to look for in --tasks")
    trees.add_argument(
        "--goal", help="the answer to --query, if you know it; else the leaves reached are listed"
    )
    parser.add_argument(
        "--step_limit", type=int, help=f"default {STEPS_WITHOUT_GOAL} for a query without a goal"
    )
    parser.add_argument("--lenient", action="store_true", help="an illegal move only costs a step")
    parser.add_argument("--environment", help=ENVIRONMENT_HELP)
    parser.add_argument("--delay", type=float, default=0.3, help="seconds between a model's moves")
    add_agent_flags(parser)
    args = parser.parse_args(argv)
    require_at_least(0, delay=args.delay)
    require_at_least(1, step_limit=args.step_limit)

    task = _task(args)
    limit = args.step_limit or (STEPS_WITHOUT_GOAL if task.goal == UNKNOWN_GOAL else None)
    environment = load_environment(args.environment)
    episode = environment(task, Stream("play", args.seed, 0), lenient=args.lenient, step_limit=limit)
    episode.default_to(load_interface(args.interface) if args.interface else None)
    if args.model:
        agent = load_agent(args.model, k=task.k, **agent_flags(args))
        agent.check(episode.task)
        act = agent.begin([episode.default_to(agent.interface_for(queries=bool(task.query)))])
    else:
        AgentOptions(**agent_flags(args)).warn_unused(["interface"], "a game that you play yourself")
        say(instructions(episode.rules))
        say("Type a call, a child's number, u to go up, or q to quit.\n")
        act = _keyboard(episode)
    say(observation_text(episode, 0))
    shown = 0
    try:
        for _ in turns(act, [episode]):
            for number, step in enumerate(episode.steps[shown:], shown):
                move = step.move.reply or move_text(episode, number)
                say(f"  {move} -> {result_text(episode, number)}")
            shown = len(episode.steps)
            time.sleep(args.delay if args.model and sys.stdout.isatty() else 0)
    except EOFError:
        say("\nGame left unfinished.")
        return 0
    if task.goal == UNKNOWN_GOAL:
        _list_leaves(episode)
        return int(episode.outcome is Outcome.ENDPOINT_ERROR)
    ending = (
        "Found the goal"
        if episode.outcome is Outcome.GOAL
        else f"Lost ({str(episode.outcome).replace('_', ' ')})"
    )
    say(
        f"{ending} after {len(episode.steps)} move{'s' * (len(episode.steps) != 1)}. DFS takes "
        f"{dfs_actions(episode.task):g} on average "
        f"here. Another tree: --seed {args.seed + 1}"
    )
    if episode.detail:
        say(episode.detail)
    if len(episode.task.names) <= MAX_DRAWN_NODES:
        console().print(_drawing(episode))
    return int(episode.outcome is Outcome.ENDPOINT_ERROR)


def _task(args: Namespace) -> Task:
    if args.goal and not args.query:
        raise InputError("goal is the answer to a query; give --query too.")
    if args.query:
        if not args.tasks or args.queries or (args.cut and not args.goal):
            raise InputError(
                "query needs --tasks, and takes the place of --queries; --cut also needs its --goal."
            )
        tree = read_tree(args.tasks)
        goal = goal_named(tree, args.goal, has_query=True) if args.goal else UNKNOWN_GOAL
        task = tree.with_goal(goal, checked_query(args.query))
        return Cutter(Cut.of(args.cut)).around_goal(task, Stream("cut", args.seed)) if args.cut else task
    if args.tasks or args.queries or args.cut:
        return TaskOptions(args.tasks, queries=args.queries, cut=args.cut).source().draw(args.seed, 0)
    (family,) = families_of([args.depth], args.shape or "perfect", args.k, args.goal_prior, args.name_pool)
    return family.task(args.seed, 0)


def _list_leaves(episode: Episode) -> None:
    task = episode.task
    leaves = [step.node for step in episode.steps if not task.count(step.node)]
    say("Leaves reached, in order:" if leaves else "No leaf was reached.")
    for leaf in dict.fromkeys(leaves):
        say(f"  {'/'.join(task.names[node] for node in task.path_to(leaf)[1:])}")
    if episode.outcome is not Outcome.STEP_LIMIT:
        say(f"The search ended early: {str(episode.outcome).replace('_', ' ')}. {episode.detail or ''}")


def _keyboard(episode: Episode) -> Act:
    k = episode.task.k
    short = {"u": UP, "up": UP} | {str(child): child for child in range(1, k + 1)}

    def act(_: list[int]) -> list[Move]:
        while (typed := input("> ").strip()).lower() not in ("q", "quit"):
            called = read_reply(typed, episode.interface, episode.view()).action
            if (action := short.get(typed.lower().removeprefix("down").strip(), called)) is not None:
                return [Move(action)]
            say(f"Type 1 to {k}, u or q.")
        raise EOFError

    return act


def _drawing(episode: Episode) -> Tree:
    task = episode.task
    visited = {0, *(step.node for step in episode.steps)}
    branches: list[Tree] = []
    for node, parent in enumerate(task.parents):
        label = task.names[node] + " (goal)" * (node == task.goal) + " *" * (node in visited)
        branches.append(branches[parent].add(label) if node else Tree(f"{label}    * visited"))
    return branches[0]
