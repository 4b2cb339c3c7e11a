"""A folder of Python source as packages, modules, classes and functions. It is parsed, and never run."""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from tree_tasks.errors import InputError, warn
from tree_tasks.game.tasks import MAX_DEPTH
from tree_tasks.sources.records import ROOT, NodePath
from tree_tasks.storage.folders import CARD_FILE

MAX_MODULE_BYTES = 8_000_000
_NOT_SOURCE = ("__pycache__", "node_modules", "site-packages")
_Definition = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
_DATASET_FILE = re.compile(
    r"dataset_(dict|info)\.json|(train|test|validation|dev)([-_.].*)?\.(jsonl?|parquet|arrow)(\.\w+)?",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<!\be\.g\.)(?<!\bi\.e\.)(?<=[.!?])\s+(?=[A-Z`])|\n\s*\n")


def is_python_source(folder: Path) -> bool:
    """Say whether a folder holds Python source. A dataset stays one, though a script lies beside it."""
    if not folder.is_dir():
        return False
    files = [*folder.glob("*"), *folder.glob("data/*")]
    is_dataset = any(_DATASET_FILE.fullmatch(path.name) for path in files)
    has_configs = (folder / CARD_FILE).is_file() and any(folder.glob("*/*.parquet"))
    return not (is_dataset or has_configs) and any(_modules(folder, 0))


def read_python_source(folder: Path) -> dict[NodePath, str]:
    """Return the first sentence of each node's docstring. A package has that of its `__init__.py`."""
    descriptions: dict[NodePath, str] = {}
    for file in _modules(folder, 0):
        path = (folder.resolve().name or ROOT, *file.relative_to(folder).parts)
        for end in range(1, len(path)):
            descriptions.setdefault(path[:end], "")
        nodes = _read_module(file, path)
        if file.name == "__init__.py":
            descriptions[path[:-1]], nodes[path] = nodes[path], ""
        if file.name != "__init__.py" or len(nodes) > 1:
            descriptions |= nodes
    if len(descriptions) < 2:
        raise InputError(f"{folder} holds no Python module with anything in it.")
    return descriptions


def first_sentence(text: str) -> str:
    return _SENTENCE_END.split(text.strip(), maxsplit=1)[0]


def _modules(folder: Path, depth: int) -> Iterator[Path]:
    """Yield the Python files under a folder, except in hidden or linked folders and in environments."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name in _NOT_SOURCE:
            continue
        if path.suffix == ".py" and path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink() and depth < MAX_DEPTH:
            is_environment = (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists()
            if not is_environment:
                yield from _modules(path, depth + 1)


def _read_module(file: Path, path: NodePath) -> dict[NodePath, str]:
    """Return the descriptions of a module at `path` and of its definitions, if it can be parsed."""
    try:
        if file.stat().st_size > MAX_MODULE_BYTES:
            raise ValueError(f"it passes the limit of {MAX_MODULE_BYTES:,} bytes")
        with warnings.catch_warnings(action="ignore"):  # Those are about the code, which is not ours.
            module = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, RecursionError) as error:
        warn(f"{file} cannot be parsed, so it is a leaf: {error}.")
        return {path: ""}
    return dict(_described(module, path))


def _described(node: ast.Module | _Definition, path: NodePath) -> Iterator[tuple[NodePath, str]]:
    """Yield the path and description of a module, class or function, and of each definition in it.

    Of several with one name, such as overloads, the first with a docstring counts.
    """
    yield path, first_sentence(ast.get_docstring(node) or "")
    children: dict[str, _Definition] = {}
    if isinstance(node, ast.Module | ast.ClassDef):
        for part in _definitions(node.body):
            if part.name not in children or not ast.get_docstring(children[part.name]):
                children[part.name] = part
    for name, child in children.items():
        yield from _described(child, (*path, name))


def _definitions(body: Iterable[ast.AST]) -> Iterator[_Definition]:
    """Yield the classes and functions among these statements, also those under an `if` or a `try`."""
    for statement in body:
        if isinstance(statement, _Definition):
            yield statement
        elif isinstance(statement, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _definitions(ast.iter_child_nodes(statement))
