"""The whole analysis of one model, from loading it to the files written."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from agents.circuits.anatomy import Anatomy, Head, head_name
from agents.circuits.binding import binding_helpers
from agents.circuits.limits import check_sizes
from agents.circuits.measures import FAILURE, HISTORY, ROLES, TARGETS, Sample
from agents.circuits.playing import Games, play_ablated, play_summary
from agents.circuits.probes import SITUATIONS
from agents.circuits.report import CIRCUIT_FILE, REPORT_FILE, example_episode, figure_names, write_outputs
from agents.circuits.timeline import has_timeline, timeline
from agents.circuits.verdict import THRESHOLDS, Pick, confirm, exhaustion_heads, explain, pick_heads, verdict
from agents.formats.compact import CompactFormat
from agents.inference.models import load_model
from agents.kinds import warn_of_other_environment
from agents.options import AgentOptions, loading_options
from agents.policies.constrained import ConstrainedPolicy
from agents.reporting.intervals import mean
from agents.rollouts import SearcherAgent, rollout
from tree_tasks.commands import progress_bar
from tree_tasks.errors import InputError
from tree_tasks.files import library_versions, read_json
from tree_tasks.folders import OutputFolder
from tree_tasks.prompts import base_preamble
from tree_tasks.rules import Episode
from tree_tasks.searchers import SEARCHERS, randomized_dfs
from tree_tasks.streams import Stream
from tree_tasks.tasks import NAME_POOL, TaskFamily
from tree_tasks.variants import Environment, load_environment, variant_name


@torch.no_grad()
def analyze(
    model: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    depth: int | None = None,
    k: int | None = None,
    probes: int | None = None,
    episodes: int | None = None,
    top_heads: int = 6,
    seed: int = 0,
    environment: Environment | str | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    device: str = "auto",
    dtype: str = "auto",
) -> dict[str, Any]:
    """Look for the history and failure heads, and return what is written to `circuit.json`.

    `probes` counts decisions of each kind, and `episodes` the games played in each condition.
    Their defaults, and `depth`'s, are 64, 200 and 3 for small agents, and 16, 48 and 2 otherwise.
    """
    name, folder = os.fspath(model), OutputFolder(output_dir, "analyze")
    check_sizes(depth, probes, episodes, top_heads)
    if name in SEARCHERS:
        raise InputError(f"{name} has no attention heads; try constructed, which is DFS as a transformer.")
    if folder.ours(CIRCUIT_FILE) and not overwrite:
        raise InputError(
            f"{folder.path} holds a finished analysis; choose another output_dir, or pass --overwrite."
        )
    run = Path(name).expanduser()
    folder.require_free(CIRCUIT_FILE, REPORT_FILE, *figure_names(has_timeline(run)))
    options = AgentOptions(revision=revision, trust_remote_code=trust_remote_code, device=device, dtype=dtype)
    loaded = load_model(name, options, k=3 if k is None else k, attn_implementation="eager")
    options.warn_unused(loading_options(loaded.identity), name)
    anatomy, trained = Anatomy(loaded.model), loaded.trained_format()
    k = k if k is not None else trained.k if trained else 3
    environment, defaults = load_environment(environment), loaded.kind.analysis
    warn_of_other_environment(name, getattr(loaded.config, "environment", None), variant_name(environment))
    pool = len(trained.pool) if trained and trained.pool else NAME_POOL
    try:
        family = TaskFamily(depth or defaults[0], k, name_pool=pool)
    except InputError as error:
        raise InputError(str(error).replace(" or raise name_pool", "")) from None
    compact = trained or CompactFormat(
        loaded.tokenizer, k, preamble=base_preamble(k, environment=environment)
    )
    compact.check(family.task(seed, 0))
    policy, games = ConstrainedPolicy(loaded.model, compact), Games(family, seed, environment)
    study = _Study(policy, anatomy, games, probes or defaults[1], episodes or defaults[2])

    with folder.claim(), progress_bar(quiet=quiet) as bar:
        line = bar.add_task("Analysis", total=5)

        def stage(text: str) -> None:
            bar.update(line, advance=1, description=text)

        found = study.run(top_heads, stage)
        stage("Over training")
        tested = {role: study.picks[role].tested for role in ROLES}
        header = {"model": name, **loaded.identity, "seed": seed, "depth": family.depth, "k": k}
        header["environment"] = variant_name(environment)
        found["timeline"] = (
            timeline(run, policy, dict(tested), games)
            if loaded.identity["source"] == "folder" and has_timeline(run)
            else None
        )
        shown = (
            anatomy.heads
            if len(anatomy.heads) <= 8
            else sorted({head for pick in study.picks.values() for head in [*pick.named, *pick.candidates]})
        )
        shallow = replace(games, family=replace(family, depth=min(family.depth, 2)))
        example = example_episode(policy, anatomy, study.transcripts(shallow, "example", 8), shown)
        circuit = header | found | {"thresholds": asdict(THRESHOLDS), "versions": library_versions()}
        with folder.writing("*") as staging:
            write_outputs(staging, circuit, example)
        stage("Analysis")
    return read_json(folder.path / CIRCUIT_FILE)


class _Study:
    def __init__(
        self,
        policy: ConstrainedPolicy,
        anatomy: Anatomy,
        games: Games,
        probes: int,
        episodes: int,
    ) -> None:
        self.policy, self.anatomy, self.games, self.seed = policy, anatomy, games, games.seed
        self.probes, self.episodes = probes, episodes
        self.plays = False
        self.picks: dict[str, Pick] = {}

    def transcripts(self, games: Games, purpose: str, count: int) -> Sequence[Episode]:
        agent = self.policy if self.plays else SearcherAgent("dfs", randomized_dfs)
        return rollout(agent, games.fresh(purpose, count))

    def sample(self, purpose: str) -> Sample:
        episodes = self.transcripts(self.games, purpose, 6 * self.probes)
        return Sample(self.policy, self.anatomy, episodes, self.probes, Stream(purpose, self.seed))

    def run(self, top: int, stage: Callable[[str], None]) -> dict[str, Any]:
        play = play_summary(rollout(self.policy, self.games.fresh("plays", self.episodes)))
        self.plays = play["success"]["mean"] >= THRESHOLDS.plays
        stage("Screening heads")
        sample = self.sample("selection")
        self.picks = {role: pick_heads(sample, role, top) for role in ROLES}
        means = sample.means
        del sample
        stage("Patching")
        sample = self.sample("confirmation")
        roles = {role: confirm(sample, role, pick, means, self.seed) for role, pick in self.picks.items()}
        helpers = [
            {
                "heads": patch["heads"],
                "job": f"relays the {'status' if role == FAILURE else 'history'}",
                "share": patch["share"],
            }
            for role, evidence in roles.items()
            for patch in evidence["patches"]
            if patch["heads"][0] in evidence["relays"]
            and patch["share"]
            and patch["share"]["mean"] >= THRESHOLDS.head_share
        ]
        helpers += exhaustion_heads(sample, roles[HISTORY], means)
        if history := self.picks[HISTORY].named:
            helpers += binding_helpers(
                sample,
                below=max(history)[0],
                top=top,
                min_attention=THRESHOLDS.attention,
                min_share=THRESHOLDS.helper_share,
            )
        stage("Ablating")
        variant = variant_name(self.games.environment)
        ability = f"It wins {play['success']['mean']:.0%} of {self.episodes} games at depth "
        ability += f"{self.games.family.depth}" + (f" of the variant {variant}" if variant else "")
        return {
            "verdict": verdict(roles, self.plays),
            **{f"{role}_heads": roles[role]["heads"] if roles[role]["established"] else [] for role in ROLES},
            "helper_heads": helpers,
            "summary": [
                f"{ability}, so it is scored on its own episodes."
                if self.plays
                else f"{ability}: it cannot play, so it is scored on DFS transcripts.",
                *(explain(role, evidence) for role, evidence in roles.items()),
                *(
                    f"Helper: {' with '.join(map(head_name, helper['heads']))} {helper['job']} "
                    f"({helper['share']['mean']:.0%} of the effect)."
                    for helper in helpers
                ),
            ],
            "plays": self.plays,
            "scored_on": "own episodes" if self.plays else "DFS transcripts",
            "play": play,
            "probes_per_situation": len(sample.probes.rows(SITUATIONS[0])),
            "roles": roles,
            "ablations": self.ablations(sample, means),
            "heads": self.head_table(sample, means),
        }

    def ablations(self, sample: Sample, means: Tensor) -> list[dict[str, Any]]:
        conditions: list[tuple[str, str, list[Head]]] = [("intact", "intact", [])]
        for role, pick in self.picks.items():
            label = role if pick.named else f"{role} candidate"
            groups = [[head] for head in pick.tested] + [pick.tested] * (len(pick.tested) > 1)
            conditions += [
                ("ablation", f"without {' + '.join(map(head_name, group))} ({label})", group)
                for group in groups
            ]
            if pick.tested:
                conditions.append(("random direction", f"control: random direction ({label})", pick.tested))
        involved = {head for pick in self.picks.values() for head in [*pick.tested, *pick.relays]}
        others = [head for head in self.anatomy.heads if head not in involved]
        for index in Stream("controls", self.seed).distinct(min(2, len(others)), len(others)):
            conditions.append(
                ("control head", f"control: without {head_name(others[index])}", [others[index]])
            )

        results = []
        for kind, label, heads in conditions:
            control_seed = self.seed if kind == "random direction" else None
            errors = sample.errors(sample.ablated(heads, means, control_seed=control_seed))
            play = None
            if self.plays:
                games = self.games.fresh("ablation", self.episodes)
                play = play_summary(
                    play_ablated(self.policy, self.anatomy, games, heads, means, control_seed=control_seed)
                )
            results.append(
                {
                    "kind": kind,
                    "label": label,
                    "heads": heads,
                    "play": play,
                    "errors": {name: mean(values) for name, values in errors.items()},
                }
            )
        return results

    def head_table(self, sample: Sample, means: Tensor) -> list[dict[str, Any]]:
        """Attention and direct effects for every head; total effects, by ablation, for those screened in."""
        probes = sample.probes
        attention = {name: sample.attention(name) for name in TARGETS}
        screened = {
            head for pick in self.picks.values() for head in [*pick.candidates, *pick.named, *pick.relays]
        }

        def effects(values: Tensor) -> dict[str, Any]:
            kinds = {
                situation: sample.by_kind(values, situation)
                for situation in SITUATIONS
                if probes.rows(situation)
            }
            table = {
                situation: {kind: mean(found) for kind, found in by_kind.items()}
                for situation, by_kind in kinds.items()
            }
            return table | {role: mean(sample.role_effect(values, role)) for role in ROLES}

        return [
            {
                "head": head,
                "attention": {
                    name: mean(mass[head]) | {"uniform": float(uniform[head[0]].mean())}
                    for name, (mass, uniform) in attention.items()
                },
                "direct_effect": effects(sample.direct[head]),
                "total_effect": effects(
                    probes.action_logits(probes.logits) - probes.action_logits(sample.ablated([head], means))
                )
                if head in screened or len(self.anatomy.heads) <= 16
                else None,
            }
            for head in self.anatomy.heads
        ]
