"""One tree from a list of paths. Text that is not plainly such a list is refused."""

import codecs
import re
import unicodedata
from pathlib import Path

from tree_tasks.errors import InputError
from tree_tasks.game.tasks import MAX_DEPTH, MAX_OWN_NODES
from tree_tasks.sources.records import ROOT, Node, at_line, checked_name

Folder = dict[str, "Folder"]
_FORMS = (
    "give one whole path a line, as `git ls-files`, `find` or `dir /s /b` prints them, or a .csv table "
    "with the columns parent and child"
)
_NO_PATH = {
    "part of a drawing": r"[│├└]|[|`+\\]--|[-=\s]{4,}$",
    "a heading": r"(?![A-Za-z]:$).*:$|Directory of |Directory: ",
    "a summary": r"total \d+\w?$|\d+ director(y|ies)(, \d+ files?)?$",
    "a line of a long listing": r"[-dl][-rwxsStT]{9}[.+@]?\s|[0-9a-f]{32,}\s|.*\t",
    "a link or an edge": r".* (->|=>|→) |\S+ -- \S+;?$",
    "a command, a message or a comment": r"[$#>] |PS [A-Z]:.*>|[A-Z]:\\[^>]*>|(find|ls|tree): ",
}
"""By what the line is instead."""
_NO_LIST = {
    "an outline": r"([-*+•]|\d+(\.\d+)+\.?)\s",
    "markup": r"<.*>$",
    "a list of trails": r".* (>|»|›) ",
}
"""These may be names, but not of most lines."""
_ANCHOR = re.compile(r"\.?[/\\]|[A-Za-z]:[/\\]")
_GIT_QUOTED = re.compile(r'"([^\\]|\\["\\abfnrtv]|\\[0-3][0-7]{2})*"')


def tree_of_paths(text: str, path: Path) -> Node:
    """The root is the deepest folder that holds everything."""
    numbered = enumerate(re.split(r"\r\n|[\r\n\0]", text), 1)
    lines = {number: line.rstrip() for number, line in numbered if line.strip()}
    _require_list(lines, path)
    separators = _separators([line.strip() for line in lines.values()])
    top: Folder = {}
    size = 0
    for number, line in lines.items():
        with at_line(path, number):
            folder = top
            for part in _parts(line.strip(), separators):
                if part not in folder:
                    folder[checked_name(part, "a name")] = {}
                    size += 1
                folder = folder[part]
            if size > MAX_OWN_NODES:
                raise InputError(f"the tree passes the limit of {MAX_OWN_NODES:,} nodes.")
    name = ROOT
    while len(top) == 1 and any(top.values()):
        ((name, top),) = top.items()
    return _as_node(name, top)


def _require_list(lines: dict[int, str], path: Path) -> None:
    texts = [line.strip() for line in lines.values()]
    margin = min(len(line) - len(line.lstrip()) for line in lines.values())
    is_anchored = 2 * sum(bool(_ANCHOR.match(text.strip('"'))) for text in texts) > len(texts)
    patterns = {kind: re.compile(pattern) for kind, pattern in _NO_PATH.items()}
    for (number, line), text in zip(lines.items(), texts, strict=True):
        kind = next((kind for kind, pattern in patterns.items() if pattern.match(text)), None)
        if not kind and line[margin].isspace() and not re.search(r"[/\\].", text):
            kind = "a line of an indented outline"
        if not kind and is_anchored and text != "." and not _ANCHOR.match(text.strip('"')):
            kind = "unlike the other lines, which begin with a folder"
        if kind:
            raise InputError(f"{path} line {number}: this is no path, but {kind}; {_FORMS}.")
    if kind := _other_format(texts):
        raise InputError(f"{path} looks like {kind}, not a list of paths; {_FORMS}.")


def _other_format(texts: list[str]) -> str | None:
    for kind, pattern in _NO_LIST.items():
        if 2 * sum(bool(re.match(pattern, text)) for text in texts) > len(texts):
            return kind
    if re.search(r"\(.*,.*\).*;$", "".join(texts)[-100_000:]) and texts[0].startswith(("(", "[")):
        return "a tree in the Newick format"
    for delimiter in (",", ";", "|", " "):
        pairs = [[cell.strip() for cell in text.split(delimiter)] for text in texts]
        if all(len(pair) > 1 for pair in pairs):
            has_chain = not {pair[0] for pair in pairs}.isdisjoint(pair[1] for pair in pairs)
            if has_chain or (delimiter != " " and not any("/" in text for text in texts)):
                return "a table"
    if len(texts) == 1 and not re.search(r"[/\\]", texts[0]):
        return "one line of text"
    return None


def _separators(texts: list[str]) -> str:
    """Where slashes part the folders, a backslash is a letter of a name."""
    if any(re.match(r'"?([A-Za-z]:|\.|\\)\\', text) for text in texts):
        return "/\\"
    if any("/" in text for text in texts):
        return "/"
    return "\\" if any("\\" in text and not _GIT_QUOTED.fullmatch(text) for text in texts) else "/"


def _parts(line: str, separators: str) -> list[str]:
    if separators == "/" and _GIT_QUOTED.fullmatch(
        line
    ):  # git quotes an unusual name, and escapes its bytes.
        line = unicodedata.normalize("NFC", codecs.escape_decode(line[1:-1].encode())[0].decode())
    elif len(line) > 1 and line[0] == line[-1] == '"':
        line = line[1:-1]
    parts = [part.strip() for part in re.split(f"[{re.escape(separators)}]", line)]
    parts = [part for part in parts if part not in ("", ".")]
    if len(parts) > MAX_DEPTH:
        raise InputError(f"the path passes the limit of depth {MAX_DEPTH}.")
    return parts


def _as_node(name: str, folder: Folder) -> Node:
    return {"name": name, "children": [_as_node(*entry) for entry in sorted(folder.items())]}
