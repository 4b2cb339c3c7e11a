"""Self-contained HTML pages. Templates escape everything, and scripts only ever set text."""

import math
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tree_tasks.storage.files import write_text

_SHARED = Path(__file__).parent


def write_page(path: Path, template: str | Path, /, **values: object) -> None:
    """`template` is the name of a file in this folder, or the path of one that may include those."""
    source = _SHARED / template
    write_text(path, _templates(source.parent).get_template(source.name).render(values))


@cache
def _templates(folder: Path) -> Environment:
    loader = FileSystemLoader([folder, _SHARED])
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    templates.globals["log"] = math.log
    return templates
