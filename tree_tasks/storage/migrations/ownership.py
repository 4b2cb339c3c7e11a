"""Which files in a folder are ours, where it has no list of them. Format 1 kept none.

A name alone proves nothing, so each group of names counts only beside a file with our content.
"""

import re
from collections.abc import Iterator
from pathlib import Path

_AGENT = (
    r"(generation_|tokenizer_)?config\.json|tokenizer\.json|chat_template\.jinja"
    r"|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)
_CHECKPOINT = (
    r"(ppo|trainer)_state\.json|trained\.safetensors|(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth"
)
_STARTED = r"\.unfinished|recipe\.yaml|snapshots/episodes-\d+\.safetensors"
_GENERATED = "`tree-tasks study` runs everything here from `training/recipes/`, writes a small file for each"
_COPIED_CHECKPOINT = re.compile(r"checkpoint-(?!\d+$).*")

# For each command: where to look, the text that proves it ours, and the names that it vouches for beside it.
_EVIDENCE = {
    "train": [
        ("run.json", '"curriculum_complete"', rf"run\.json|{_STARTED}|{_AGENT}"),
        (".unfinished", "", _STARTED),
        ("metrics.json", '"passed_at"', rf"metrics\.json|learning_curve\.png|{_AGENT}"),
        ("base/config.json", '"base": true', _AGENT),
        ("checkpoint-*/ppo_state.json", '"curriculum"', f"{_CHECKPOINT}|{_AGENT}"),
        ("checkpoint-*/trained.safetensors", "value_head", f"{_CHECKPOINT}|{_AGENT}"),
        (".partial-checkpoints/checkpoint-*/trained.safetensors", "", f"{_CHECKPOINT}|{_AGENT}"),
    ],
    "evaluate": [
        ("settings.json", '"task_fingerprint"', r"settings\.json|transcripts\.jsonl"),
        ("results.json", '"task_fingerprint"', r"results\.json"),
        ("report.html", "<title>tree-tasks evaluation", r"report\.html"),
    ],
    "analyze": [
        ("circuit.json", '"helper_heads"', r"circuit\.json|heads\.png|ablations\.png"),
        ("circuit.json", '"timeline": {', r"over_training\.png"),
        ("circuit.html", "<title>Search circuit of", r"circuit\.html"),
    ],
    "dataset": [
        ("*/manifest.json", '"played_by"', r"manifest\.json|(train|validation|test)\.parquet"),
        (".partial-[0-9]*-*/*.parquet", "PAR1", r"(train|validation|test)\.parquet"),
    ],
    "study": [
        ("results.md", _GENERATED, ""),
        ("results/*-seed*.json", '"curriculum_complete"', r"(depth|curriculum|pretrained)\.png"),
        ("*-seed*.log", "PPO stage", ""),
    ],
}


def written_files(folder: Path, command: str) -> Iterator[str]:
    for where, proof, names in _EVIDENCE.get(command, ()):
        for witness in filter(Path.is_file, folder.glob(where)):
            is_copy = witness.parent != folder and _COPIED_CHECKPOINT.fullmatch(witness.parent.name)
            if not is_copy and proof.encode() in witness.read_bytes():
                beside = (*witness.parent.glob("*"), *witness.parent.glob("*/*"))
                vouched = [p for p in beside if re.fullmatch(names, p.relative_to(witness.parent).as_posix())]
                yield from (path.relative_to(folder).as_posix() for path in (witness, *vouched))


def looks_like_part_of_run(folder: Path) -> bool:
    """For a run's `evaluation` or `analysis` whose list does not say whether the run itself made it."""
    witness, proof = {
        "evaluation": (folder / "settings.json", b'"agent": {'),
        "analysis": (folder.parent / "README.md", b"## Search circuit"),
    }[folder.name]
    return witness.is_file() and proof in witness.read_bytes()
