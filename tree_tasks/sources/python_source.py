"""A folder of Python source as packages, modules, classes and functions. It is parsed, and never run."""

import ast
import os
import re
import shutil
import subprocess
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from tree_tasks.errors import InputError, first_line, warn
from tree_tasks.game.tasks import MAX_CHILDREN, MAX_DEPTH
from tree_tasks.sources.records import ROOT, NodePath, checked_name

MAX_MODULE_TOKENS = 750_000
"""Python's parser needs several hundred bytes of memory for each word, mark and line break."""
_TOKEN = re.compile(rb"\w+|[^ ]")
_INSTALLED = ("__pycache__", "__pypackages__", "node_modules", "site-packages")
_BUILT = ("build", "_build", "dist")
_Definition = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
_RULE = r"[-=~^*#+_]{3,}"
_HEADING = re.compile(rf"\A(({_RULE}\s+)?.+\s{_RULE}|#+ .+) *\n\s*\n(?=\w)")
_DECORATION = re.compile(rf"^ *{_RULE}(?!\S)|(?<!\S){_RULE} *$|\A#+ ", re.MULTILINE)
_ABBREVIATIONS = r"[Ee]\.g [Ii]\.e a\.k\.a w\.r\.t U\.S vs [Cc]f viz approx incl resp Dr Mr Mrs Ms St".split()
_SENTENCE_END = re.compile(
    "".join(rf"(?<!\b{word}\.)" for word in _ABBREVIATIONS) + r"(?<=[.!?])\s+(?=[A-Z`])|(?<=。)|\n\s*\n"
)


def read_python_source(folder: Path) -> dict[NodePath, str]:
    """Return the first docstring sentence of each package, module, class and function in a folder, by path.

    A package has that of its `__init__.py`. A file that cannot be parsed gives a warning, and a folder
    without modules is refused.
    """
    descriptions: dict[NodePath, str] = {}
    links_first = sorted(python_files(folder), key=Path.is_symlink, reverse=True)
    for file in {file.resolve(): file for file in links_first}.values():  # A file replaces links to it.
        path = (folder.resolve().name or ROOT, *file.relative_to(folder).parts)
        nodes = {}
        try:
            for name in path:
                checked_name(name, "a name")
            nodes[path] = ""
            nodes |= dict(_described(_parse(file), path))
        except (SyntaxError, ValueError, RecursionError, MemoryError, OSError) as error:
            warn(f"{file} cannot be parsed, so it gives no queries: {first_line(error).rstrip('.')}.")
        if not nodes:
            continue
        for end in range(1, len(path)):
            descriptions.setdefault(path[:end], "")
        if file.name == "__init__.py":
            descriptions[path[:-1]], nodes[path] = nodes[path], ""
        if file.name != "__init__.py" or len(nodes) > 1:
            descriptions |= nodes
    if len(descriptions) < 2:
        raise InputError(f"{folder} holds no Python module with anything in it.")
    return descriptions


def python_files(folder: Path, ignored: set[Path] | None = None, depth: int = 0) -> Iterator[Path]:
    """Yield the Python files under a folder, but for those that are hidden, ignored, installed or built."""
    if ignored is None or (folder / ".git").exists():
        ignored = _ignored_by_git(folder)
    for path in sorted(set(folder.glob("[!.]*")) - ignored):
        if path.suffix == ".py" and path.is_file():
            yield path
        elif path.is_dir() and not (path.is_symlink() or _is_generated(path)) and depth < MAX_DEPTH // 2:
            yield from python_files(path, ignored, depth + 1)


def _is_generated(folder: Path) -> bool:
    """Say whether an installer or a build made a folder. A `build` with modules of its own is source."""
    if folder.name in _BUILT:
        return not any(folder.glob("*.py"))
    return folder.name in _INSTALLED or any(
        os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta")
    )


def _ignored_by_git(folder: Path) -> set[Path]:
    """Return the files and folders under this one that git ignores. Without git, it warns and returns none.

    Where git tracks nothing, as in a download or an installed package, only the `.gitignore` files within the
    folder count.
    """
    if not shutil.which("git"):
        warn(f"git is not installed, so the files in {folder} that it would ignore are read too.")
        return set()
    git = ["git", "-c", "core.fsmonitor="]  # A repository could name any program there.

    def run(*words: str) -> str:
        """Return what a command of git prints in the folder, which is nothing if it fails."""
        return os.fsdecode(subprocess.run([*git, *words], cwd=folder, capture_output=True).stdout)

    with tempfile.TemporaryDirectory() as scratch:
        if not run("ls-files"):
            git += ["--git-dir", scratch, "--work-tree", ".", "-c", "core.excludesFile="]
            run("init")
        listing = run("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    return {folder / name for name in listing.split("\0")}


def _parse(file: Path) -> ast.Module:
    """Return the syntax tree of a Python file, and refuse one of more than `MAX_MODULE_TOKENS` tokens."""
    source = file.read_bytes()
    if len(source) > MAX_MODULE_TOKENS and any(islice(_TOKEN.finditer(source), MAX_MODULE_TOKENS, None)):
        raise InputError(f"it passes the limit of {MAX_MODULE_TOKENS:,} words and marks.")
    with warnings.catch_warnings(action="ignore"):  # Those are about the code, which is not ours.
        return ast.parse(source)


def _described(node: ast.Module | _Definition, path: NodePath) -> Iterator[tuple[NodePath, str]]:
    """Yield the path and description of a module, class or function, and of each definition in it.

    Of several with one name, such as overloads or fallbacks, the one with the most definitions in it counts,
    and among those the first with a docstring.
    """
    yield path, first_sentence(ast.get_docstring(node) or "")
    namesakes = defaultdict(list)
    for part in _definitions(node):
        namesakes[checked_name(part.name, "a name")].append(part)
    if len(namesakes) > MAX_CHILDREN:
        raise InputError(f"it passes the limit of {MAX_CHILDREN:,} definitions side by side.")
    for name, parts in namesakes.items():
        real = max(parts, key=lambda part: (len(list(_definitions(part))), bool(ast.get_docstring(part))))
        yield from _described(real, (*path, name))


def _definitions(node: ast.Module | _Definition) -> Iterator[_Definition]:
    """Yield the classes and functions of a module or class in order, also under `if` or `match`.

    It does not look inside them, and a function yields nothing.
    """
    waiting: list[ast.AST] = [*reversed(node.body)] if isinstance(node, ast.Module | ast.ClassDef) else []
    while waiting:
        part = waiting.pop()
        if isinstance(part, _Definition):
            yield part
        elif not isinstance(part, ast.expr):
            waiting += reversed(list(ast.iter_child_nodes(part)))


def first_sentence(text: str) -> str:
    """Return a text's first sentence. A heading's words count only if no paragraph follows it."""
    text = _DECORATION.sub("\n\n", _HEADING.sub("", text.strip()))
    return _SENTENCE_END.split(text.strip(), maxsplit=1)[0]
