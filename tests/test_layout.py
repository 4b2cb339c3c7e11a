"""The layout that docs/development.md describes."""

import ast
import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ("tree_tasks", "agents", "hub_cards", "training")
SOURCES = {
    path.relative_to(ROOT).with_suffix("").parts: ast.parse(path.read_text(encoding="utf-8"))
    for package in PACKAGES
    for path in (ROOT / package).rglob("*.py")
}
PARTS_OF_AGENTS = (
    "run_folder bundled reporting options rollouts trajectory rendering decoding families policies endpoints "
    "loading evaluation circuits play __init__"
).split()


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


def test_no_import_runs_upwards_within_agents():
    rank = {part: number for number, part in enumerate(PARTS_OF_AGENTS)}
    upwards = [
        (module, name)
        for module, tree in SOURCES.items()
        for name in imported(ast.walk(tree))
        if module[0] == name[0] == "agents" and rank.get(name[1], len(rank)) > rank[module[1]]
    ]
    assert upwards == []


def test_only_a_run_with_a_warm_up_imports_it():
    importers = [
        module
        for module, tree in SOURCES.items()
        if not {"chat_warmup", "studies"} & set(module)
        and any("chat_warmup" in name for name in imported(tree.body))
    ]
    assert importers == []


def test_no_two_classes_have_one_name():
    nodes = (node for tree in SOURCES.values() for node in ast.walk(tree))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_main_paths_files_exist_and_have_about_4000_lines():
    table = (ROOT / "docs" / "development.md").read_text().partition("## The main path")[2].partition("##")[0]
    lines, folder = 0, ""
    for cell in re.findall(r"^\| \d\. [^|]+\|([^|]+)\|", table, re.M):
        for name in re.findall(r"`([^`]+)`", cell):
            if name.endswith("/"):
                folder = name
            else:
                lines += len((ROOT / (name if "/" in name else folder + name)).read_text().splitlines())
    assert 3500 < lines < 4600
