"""`tree-tasks play`: a person plays in the terminal, or watches a model."""

import sys
import time
from dataclasses import dataclass

from rich.tree import Tree

from agents.loading import load_agent
from agents.options import MODEL_HELP, AgentOptions
from agents.rollouts import Act, check_playable, turns
from tree_tasks import FORGET, UP, Episode, InputError, Move, Outcome, Stream, Task, dfs_actions
from tree_tasks.cli.flags import Parser, flag
from tree_tasks.cli.terminal import console, say
from tree_tasks.game.episode import Transcript, load_environment
from tree_tasks.game.memory import ALL, OWN
from tree_tasks.game.tasks import GOAL_LEFT_OUT
from tree_tasks.interfaces.loading import load_interface
from tree_tasks.sources.options import GameOptions, TaskOptions
from tree_tasks.sources.picking import Cut
from tree_tasks.sources.records import checked_query, goal_named
from tree_tasks.sources.task_files import read_tree
from tree_tasks.text.prompts import instructions, move_text, observation_text, result_text
from tree_tasks.text.replies import read_reply

STEPS_WITHOUT_GOAL = 12
MAX_DRAWN_NODES = 150


@dataclass(frozen=True)
class PlayOptions(GameOptions):
    """The flags of `tree-tasks play`, beside those of its model."""

    model: str | None = flag(None, f"{MODEL_HELP}; leave it out to play yourself")
    query: str | None = flag(None, "what to look for in --tasks")
    goal: str | None = flag(None, "the answer to --query, if you know it; else the leaves reached are listed")
    step_limit: int | None = flag(None, f"default {STEPS_WITHOUT_GOAL} for a query without a goal", 1)
    delay: float = flag(0.3, "seconds between a model's moves", 0)

    def task(self) -> Task:
        """Return the task to play: `query` on the tree in `tasks`, one drawn from files, or a random one.

        A query without `goal` gives a task with no goal. Flags that do not go together raise `InputError`.
        """
        if self.query:
            if not self.tasks or self.queries or (self.cut and not self.goal):
                raise InputError(
                    "query needs --tasks, and takes the place of --queries; --cut also needs its --goal."
                )
            tree = read_tree(self.tasks)
            goal = goal_named(tree, self.goal, has_query=True) if self.goal else GOAL_LEFT_OUT
            task = tree.with_goal(goal, checked_query(self.query))
            return Cut.of(self.cut).around_goal(task, Stream("cut", self.seed)) if self.cut else task
        if self.goal:
            raise InputError("goal is the answer to a query; give --query too.")
        if self.tasks or self.queries or self.cut:
            return (
                TaskOptions(tasks=self.tasks, queries=self.queries, cut=self.cut).source().draw(self.seed, 0)
            )
        return self.family().task(self.seed, 0)


def main(argv: list[str]) -> int:
    """Run `tree-tasks play`. Return 1 if an endpoint error ended the game, and else 0, even for a loss."""
    parser = Parser("tree-tasks play", example="--model bundled --depth 3")
    keywords = parser.add_flags(PlayOptions).add_flags(AgentOptions, "model").keywords(argv)
    options = PlayOptions.take(keywords)
    task = options.task()
    limit = options.step_limit or (STEPS_WITHOUT_GOAL if task.goal == GOAL_LEFT_OUT else None)
    environment = load_environment(options.environment)
    episode = environment(
        task,
        Stream("play", options.seed, 0),
        lenient=options.lenient,
        step_limit=limit,
        memory=options.memory,
    )
    if keywords["interface"]:
        episode.default_to(load_interface(keywords["interface"]))
    if options.model:
        agent = load_agent(options.model, k=task.k, **keywords)
        check_playable(agent, episode)
        act = agent.begin([episode.default_to(agent.interface_for(task))])
    else:
        AgentOptions(**keywords).warn_unused(["interface"], "a game that you play yourself")
        _say_rules(episode)
        act = _keyboard_player(episode)
    say(observation_text(episode, 0))
    shown = 0
    try:
        for _ in turns(act, [episode]):
            if options.model or episode.memory.kind == ALL or episode.outcome:
                _say_turns(episode, shown)
            else:
                console().clear()
                _say_rules(episode)
                say(observation_text(episode.shown, 0))
                _say_turns(episode.shown, 0)
            shown = len(episode.steps)
            if options.model and sys.stdout.isatty():
                time.sleep(options.delay)
    except EOFError:
        say("\nGame left unfinished.")
        return 0
    if task.goal == GOAL_LEFT_OUT:
        _list_leaves(episode)
    else:
        _say_ending(episode, options.seed)
    return int(episode.outcome is Outcome.ENDPOINT_ERROR)


def _say_rules(episode: Episode) -> None:
    """Print the rules, and the keys that a person plays with."""
    say(instructions(episode.rules))
    forget = " f to forget," if episode.memory.kind == OWN else ""
    say(f"Type a call, a child's number, u to go up,{forget} or q to quit.\n")


def _say_turns(episode: Transcript, first: int) -> None:
    """Print each move and its result, from the turn `first` on."""
    for turn, step in enumerate(episode.steps[first:], first):
        say(f"  {step.move.reply or move_text(episode, turn)} -> {result_text(episode, turn)}")


def _say_ending(episode: Episode, seed: int) -> None:
    """Print how the game ended, how DFS compares, the next seed, the goal's path, and the tree if small."""
    task = episode.task
    ending = "Found the goal"
    if episode.outcome is not Outcome.GOAL:
        ending = f"Lost ({str(episode.outcome).replace('_', ' ')})"
    moves = "1 move" if episode.actions == 1 else f"{episode.actions} moves"
    say(
        f"{ending} after {moves}. DFS takes {dfs_actions(task):g} on average here. "
        f"Another tree: --seed {seed + 1}"
    )
    if episode.detail:
        say(episode.detail)
    say(f"The goal was {_path_text(task, task.goal)}.")
    if len(task.names) <= MAX_DRAWN_NODES:
        console().print(_drawing(episode))


def _drawing(episode: Episode) -> Tree:
    """Return the episode's tree for the terminal, with its goal and the visited nodes marked."""
    task = episode.task
    visited = {step.node for step in episode.steps}
    branches = [Tree(f"{task.names[0]} *    * visited")]
    for node in range(1, len(task.names)):
        marks = (" (goal)" if node == task.goal else "") + (" *" if node in visited else "")
        branches.append(branches[task.parents[node]].add(task.names[node] + marks))
    return branches[0]


def _path_text(task: Task, node: int) -> str:
    """Return the names from below the root down to a node, joined by slashes."""
    return "/".join(task.names[step] for step in task.path_to(node)[1:])


def _list_leaves(episode: Episode) -> None:
    """Print the leaves that a search without a known goal has reached, and why it ended if that was early."""
    task = episode.task
    leaves = [step.node for step in episode.steps if not task.count(step.node)]
    say("Leaves reached, in order:" if leaves else "No leaf was reached.")
    for leaf in dict.fromkeys(leaves):
        say(f"  {_path_text(task, leaf)}")
    if episode.outcome not in (Outcome.STEP_LIMIT, Outcome.SEARCHED_ALL):
        say(f"The search ended early: {str(episode.outcome).replace('_', ' ')}. {episode.detail or ''}")


def _keyboard_player(episode: Episode) -> Act:
    """Return a player that reads each move from the terminal. It raises `EOFError` to quit."""
    k = episode.task.k
    short = {"u": UP, "up": UP} | {str(child): child for child in range(1, k + 1)}
    if episode.memory.kind == OWN:
        short["f"] = FORGET

    def read_move(_: list[int]) -> list[Move]:
        while (typed := input("> ").strip()).lower() not in ("q", "quit"):
            called = read_reply(typed, episode.interface, episode.view())
            if (action := short.get(typed.lower().removeprefix("down").strip(), called.action)) is not None:
                return [Move(action, then=called.then)]
            say(f"Type 1 to {k}, u or q.")
        raise EOFError

    return read_move
