"""One run of a study: train if need be, measure the agent, and write a small result file.

`tree-tasks study` starts this module in a process of its own for each run. A job that is started again
continues from what its folder holds.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import mean
from typing import cast

import torch
from safetensors.torch import load_file
from torch import Tensor

from agents import load_agent, run_folder
from agents.circuits.schema import columns
from agents.evaluation.transcripts import StoredEpisode, read_episodes
from agents.families.loading import folder_of, load_model
from agents.options import AgentOptions
from agents.policies.constrained import ConstrainedPolicy
from training.chat_warmup.switches import turn_off_switches
from training.studies import (
    ANALYSED,
    CHAT_AGENT,
    CHAT_CONTROL,
    CURRICULA,
    FIND_FLAGS,
    RANKED,
    STUDIES,
    STUDY_RECIPES,
    VARIANTS,
    Run,
)
from tree_tasks import UP, Episode, Outcome, Stream, TaskFamily, cli, dfs_actions
from tree_tasks.game.memory import memory_use
from tree_tasks.game.mistakes import survival
from tree_tasks.game.moves import DEAD_END, OPEN, STATUSES
from tree_tasks.storage.files import JsonObject, atomic, read_json, write_json

FURTHER_GAMES = {
    "default": [
        "--depths 6 --episodes 200",
        "--shape full --depths 4 5 --episodes 500",
        "--shape full --depths 6 --episodes 200",
    ],
    "paper": ["--shape full --depths 4 --episodes 500"],
    "forget-no-limit": ["--depths 4 --episodes 500 --memory own:16"],
}
"""The flags of `tree-tasks evaluate` for the games that a recipe's agents play after their run's own."""

_DEEP = "--depths 12 --no_goal --memory own:48"
LONG_GAMES = {
    "sampled": f"{_DEEP} --episodes 8 --step_limit 20000",
    "greedy": f"{_DEEP} --episodes 1 --temperature 0 --step_limit 1000000",
}
"""The flags for the long games of an agent that forgets."""

_CHAT = f"--model {CHAT_AGENT} --dtype bfloat16"
_FIND = "--benchmark find --no-lenient --tiers cut2 --episodes 100"
CHAT_TESTS = {
    "transfer": f"--model {CHAT_AGENT} --benchmark transfer",
    "updown": f"{_CHAT} --interface updown --depths 2 3 --episodes 200",
    "drawn": f"{_CHAT} --interface varied --depths 2 3 --episodes 200",
    "find": f"{_CHAT} --interface varied {_FIND}",
    "shuffled": f"{_CHAT} --interface varied {_FIND} --shuffle_queries",
    "baselines": f"--model dfs encoder-dfs {_FIND}",
}
"""The flags of `tree-tasks evaluate` for each test of the chat agent."""
CONTROL_TEST = "--benchmark transfer --episodes 30 --dtype bfloat16"
_AGENT = "--name agent --model"
ROW_FIELDS = (
    "depth shape memory episodes success_rate success_interval held_over_fewest causes task_fingerprint"
).split()
"""What is kept of each row of a trained agent's evaluation."""
SHOWN_NAMES = 12
"""How many of the names in the matrix B are kept for the figure."""


def run_job(run: Run, output_dir: Path, docs_dir: Path) -> None:
    """Do the run in its folder under `output_dir`, and write its result file under `docs_dir`.

    A bundled agent or a run of `FIND_FLAGS` is only measured. Any other is trained first, unless that is
    done.
    """
    folder = output_dir / run.name
    result: JsonObject
    if run.recipe in FIND_FLAGS:
        result = {"rows": _evaluate(folder, f"--benchmark find --no-lenient {FIND_FLAGS[run.recipe]}")}
    elif run.recipe.startswith("bundled"):
        result = _measure_bundled(run, folder)
    else:
        if not (folder / run_folder.RUN_FILE).exists():
            own_recipe = STUDY_RECIPES / f"{run.recipe}.yaml"
            config = own_recipe if own_recipe.exists() else run.recipe
            _run_command(folder, f"train --seed {run.seed} --threads 1 --config", config)
        result = _measure_trained(run, folder)
    write_json(run.result_path(docs_dir), result)


def _measure_trained(run: Run, folder: Path) -> JsonObject:
    """Return a finished run's run.json and evaluation rows, with the further results that its studies need.

    By recipe, those are deeper trees, circuits, evenness of choice, the paper's matrices, order of search,
    held-out interfaces or long games. Each has a subfolder, and is skipped if it is done.
    """
    result: JsonObject = dict(run_folder.read_run(folder))
    recipe = result["recipe"]
    result["rows"] = _agent_rows(folder / run_folder.EVALUATION)
    for number, flags in enumerate(FURTHER_GAMES.get(run.recipe, []), 1):
        further = folder / f"evaluation-{number}"
        _evaluate(further, f"{flags} --name_pool {recipe['name_pool']} --seed {run.seed} {_AGENT}", folder)
        result["rows"] += _agent_rows(further)
    if run.recipe in [*ANALYSED, *VARIANTS, *CURRICULA, "forget", "forget-no-limit"]:
        result |= _circuits(folder, folder, run.seed, recipe)
    if run.recipe in STUDIES["randomized"]:
        family = TaskFamily(4, recipe["k"], name_pool=recipe["name_pool"])
        episodes = [Episode(family.task(run.seed, n, "test"), Stream("evenness", n)) for n in range(300)]
        distances = unevenness(cast(ConstrainedPolicy, load_agent(folder)), episodes)
        result["randomness"] = {"mean": mean(distances)}
    if run.recipe == "paper":
        result["theorem"] = theorem_shares(_read_matrices(folder / "model.safetensors"))
        snapshots = run_folder.snapshots(folder)
        shown = [*snapshots[:5:2], *snapshots[7:8], snapshots[-1]]  # Most changes early.
        result["matrices"] = {played: _matrices_to_draw(path) for played, path in shown}
    if run.recipe in RANKED:
        records = _agent_episodes(folder / run_folder.EVALUATION)
        result["ranking"] = ranking(record for record in records if record.task.depth == 3)
    if run.recipe == CHAT_CONTROL:
        result["tests"] = {"transfer": _evaluate(folder / "transfer", f"{CONTROL_TEST} {_AGENT}", folder)}
    if run.recipe == "forget":
        for name, flags in LONG_GAMES.items():
            _evaluate(folder / name, f"{flags} {_AGENT}", folder)
            result[name] = long_game_summary(_agent_episodes(folder / name))
    return result


def _measure_bundled(run: Run, folder: Path) -> JsonObject:
    """Return the analyses of a bundled agent. The chat agent is also tested, with and without its switches.

    A copy whose switches are back at zero is the nearest that we have to that agent before PPO.
    """
    recipe = run_folder.read_run(folder_of(run.recipe))["recipe"]
    if run.recipe != CHAT_AGENT:
        return {"recipe": recipe} | _circuits(run.recipe, folder, run.seed, recipe)
    copy = folder / "switched-off-agent"
    if not copy.exists():
        model, tokenizer, _ = load_model(CHAT_AGENT, AgentOptions(device="cpu"))
        turn_off_switches(model, recipe["train_layers"])
        with atomic(copy) as partial:
            model.save_pretrained(partial)
            tokenizer.save_pretrained(partial)
    tests = {test: _evaluate(folder / test, flags) for test, flags in CHAT_TESTS.items()}
    tests["switched-off"] = _evaluate(
        folder / "switched-off", f"{CONTROL_TEST} --name switched-off --model", copy
    )
    return {
        "recipe": recipe,
        "tests": tests,
        "chat_circuit": _analyze(folder / "circuit", "--interface files", CHAT_AGENT),
        "without_switches": _analyze(folder / "switched-off-circuit", "--interface files", copy),
    }


def _run_command(folder: Path, words: str, *paths: str | Path) -> None:
    """Run `tree-tasks WORDS PATHS --output_dir FOLDER`, and end the job with its status if it fails."""
    if status := cli.main([*words.split(), *map(str, paths), "--output_dir", str(folder)]):
        sys.exit(status)


def _evaluate(folder: Path, flags: str, *paths: Path) -> list[JsonObject]:
    """Return the rows of the folder's results, running `tree-tasks evaluate` if it has none."""
    if not (folder / "results.json").exists():
        _run_command(folder, f"evaluate {flags}", *paths)
    return read_json(folder / "results.json")["rows"]


def _analyze(folder: Path, flags: str, model: str | Path) -> JsonObject:
    """Return the contents of the folder's circuit.json, running `tree-tasks analyze` if it has none.

    The model's local path, the long table of attention and the example game are left out.
    """
    if not (folder / "circuit.json").exists():
        _run_command(folder, f"analyze {flags} --model", model)
    circuit = read_json(folder / "circuit.json")
    return {key: value for key, value in circuit.items() if key not in ("model", "heads", "example")}


def _agent_episodes(folder: Path) -> list[StoredEpisode]:
    """Return the episodes that the trained agent played in an evaluation, without those of its baselines."""
    return [episode for episode in read_episodes(folder) if episode.model == run_folder.AGENT]


def _agent_rows(folder: Path) -> list[JsonObject]:
    """Return the trained agent's rows of an evaluation, cut down to their trees, success and use of memory.

    Each row also counts the first mistakes of the games that the agent lost at its depth.
    """
    mistakes = defaultdict[int, Counter[str]](Counter)
    for episode in _agent_episodes(folder):
        if episode.outcome is not Outcome.GOAL:
            mistakes[episode.task.depth][episode.lifetime.mistake or str(episode.outcome)] += 1
    return [
        {key: row[key] for key in ROW_FIELDS if key in row} | {"first_mistakes": mistakes[row["depth"]]}
        for row in read_json(folder / "results.json")["rows"]
        if row["model"] == run_folder.AGENT
    ]


def _circuits(model: str | Path, folder: Path, seed: int, recipe: JsonObject) -> JsonObject:
    """Return the model's usual analysis as `circuit`, and all its analyses as `circuits`.

    If the usual one is no deeper than its training, a second goes one level past that. Missing ones are run.
    """
    circuits = [_analyze(folder / run_folder.ANALYSIS, f"--seed {seed}", model)]
    depth = max(recipe["depths"]) + 1
    if circuits[0]["depth"] < depth:
        circuits.append(_analyze(folder / f"analysis-depth{depth}", f"--seed {seed} --depth {depth}", model))
    for circuit in circuits:
        if circuit["timeline"]:
            circuit["timeline"] = columns(circuit["timeline"]["points"])
    return {"circuit": circuits[0], "circuits": circuits}


def long_game_summary(episodes: Sequence[StoredEpisode]) -> JsonObject:
    """Return the horizon of some games under `own:N`, their first mistakes, and the most turns held."""
    lifetimes = [episode.lifetime for episode in episodes]
    _, horizon = survival(lifetimes)
    return {
        "horizon": horizon,
        "first_mistakes": Counter(life.mistake for life in lifetimes if life.mistake),
        "most_held": max(memory_use(episode.memory, episode.steps)["most_held"] for episode in episodes),
    }


def unevenness(policy: ConstrainedPolicy, episodes: Sequence[Episode]) -> list[float]:
    """Play the episodes, and return the policy's total variation from uniform over the untried children.

    There is one value for each state that has two or more untried children.
    """
    distances = []
    for episode, trajectory in zip(episodes, policy.sample(episodes), strict=True):
        replay = Episode(episode.task)
        for step, logits in zip(episode.steps, trajectory.logits, strict=True):
            untried = replay.untried()
            if len(untried) > 1:
                distances.append(float((logits[untried].softmax(0) - 1 / len(untried)).abs().sum() / 2))
            replay.step(step.move)
    return distances


def ranking(episodes: Iterable[StoredEpisode]) -> dict[str, float | None]:
    """Return the share of nodes searched in the prior's order, and won games' length over ranked DFS's.

    Either is None if no game counts towards it.
    """
    in_order = []
    actions = ranked_actions = 0.0
    for episode in episodes:
        record, task = episode.record, episode.task
        prior = task.goal_prior or (1,) * task.k
        order = sorted(range(1, task.k + 1), key=lambda child: -prior[child - 1])
        tried = defaultdict(list)
        for node, action in zip(episode.path, record["actions"], strict=False):
            if action and task.children(node):
                tried[node].append(action)
        in_order += [children == order[: len(children)] for children in tried.values()]
        if episode.outcome is Outcome.GOAL:
            actions += len(record["actions"])
            ranked_actions += dfs_actions(task, ranked=True)
    return {
        "in_order": sum(in_order) / len(in_order) if in_order else None,
        "length_ratio": actions / ranked_actions if actions else None,
    }


def theorem_shares(matrices: dict[str, Tensor]) -> dict[str, float]:
    """Return, for each statement of the paper's Theorem 1, the share of its columns in which it is true."""
    b, c, p, q = (matrices[name] for name in "BCPQ")
    names, filler = b[:-1, :-1], b[-1, :-1]
    off_diagonal = names.clone().fill_diagonal_(-torch.inf).amax(0)
    inner, leaf = STATUSES.index(OPEN), STATUSES.index(DEAD_END)
    is_true: dict[str, Tensor | list[Tensor]] = {
        "diagonal": names.diag() > filler,
        "filler": filler > off_diagonal,
        "same_label": [c[inner, inner] > c[leaf, inner], c[leaf, leaf] > c[inner, leaf]],
        "lowers_tried": [(p[:, n] > p[n, n]).sum() == len(p) - 1 for n in range(1, len(p))],
        "up_or_down": [q[UP, leaf] > q[1:, leaf].max(), q[UP, inner] < q[1:, inner].min()],
    }
    return {statement: float(sum(columns) / len(columns)) for statement, columns in is_true.items()}


def _read_matrices(path: Path) -> dict[str, Tensor]:
    """Read the matrices B, C, P and Q of the paper's model from a weights file."""
    return {name[-1]: weight for name, weight in load_file(path).items()}


def _matrices_to_draw(path: Path) -> JsonObject:
    """Read the four matrices, and return the parts that the figure shows as rounded lists.

    B keeps its first names and its filler row. No decision is made at the goal, so C and Q lose that label.
    Softmax ignores a constant, so B and C are given less their columns' medians.
    """
    matrices = _read_matrices(path)
    b, c = (matrix - matrix.quantile(0.5, 0) for matrix in (matrices["B"], matrices["C"][:2, :2]))
    matrices |= {"B": b[[*range(SHOWN_NAMES), -1], :SHOWN_NAMES], "C": c, "Q": matrices["Q"][:, :2]}
    return {name: matrices[name].double().round(decimals=1).tolist() for name in "BCPQ"}


if __name__ == "__main__":
    recipe_name, seed_text, *folders = sys.argv[1:]
    run_job(Run(recipe_name, int(seed_text)), *map(Path, folders))
