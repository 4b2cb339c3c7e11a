"""A folder of Python source as packages, modules, classes and functions. It is parsed, and never run."""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from tree_tasks.errors import InputError, warn
from tree_tasks.game.tasks import MAX_DEPTH
from tree_tasks.sources.records import Node, new_node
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


def read_python_source(folder: Path) -> Node:
    """Return a folder's tree, in which a node's description is the first sentence of its docstring.

    A package has that of its `__init__.py`.
    """
    root = new_node(folder.resolve().name or ".")
    packages = {folder: root}

    def package_of(path: Path) -> Node:
        """Return a folder's node, and add it and its parents to the tree if they are new."""
        if path not in packages:
            packages[path] = new_node(path.name)
            package_of(path.parent)["children"].append(packages[path])
        return packages[path]

    for path in _modules(folder, 0):
        module, package = _read_module(path), package_of(path.parent)
        if path.name == "__init__.py":
            package["description"], module["description"] = module["description"], ""
        if path.name != "__init__.py" or module["children"]:
            package["children"].append(module)
    if not root["children"]:
        raise InputError(f"{folder} holds no Python module with anything in it.")
    return root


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


def _read_module(path: Path) -> Node:
    """Return a file's node with its definitions below it, or a leaf if it cannot be parsed."""
    try:
        if path.stat().st_size > MAX_MODULE_BYTES:
            raise ValueError(f"it passes the limit of {MAX_MODULE_BYTES:,} bytes")
        with warnings.catch_warnings(action="ignore"):  # Those are about the code, which is not ours.
            module = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, RecursionError) as error:
        warn(f"{path} cannot be parsed, so it is a leaf: {error}.")
        return new_node(path.name)
    return _definition_node(path.name, module)


def _definition_node(name: str, node: ast.Module | _Definition) -> Node:
    """Return the node of a module, class or function, with its definitions as children.

    Of several with one name, such as overloads, the first with a docstring counts.
    """
    children: dict[str, Node] = {}
    if isinstance(node, ast.Module | ast.ClassDef):
        for part in _definitions(node.body):
            if part.name not in children or not children[part.name]["description"]:
                children[part.name] = _definition_node(part.name, part)
    description = first_sentence(ast.get_docstring(node) or "")
    return Node(name=name, description=description, children=list(children.values()))


def _definitions(body: Iterable[ast.AST]) -> Iterator[_Definition]:
    """Yield the classes and functions among these statements, also those under an `if` or a `try`."""
    for statement in body:
        if isinstance(statement, _Definition):
            yield statement
        elif isinstance(statement, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _definitions(ast.iter_child_nodes(statement))
