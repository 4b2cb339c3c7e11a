"""Self-contained HTML pages. Templates escape everything, and scripts only ever set text."""

import math
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tree_tasks.storage.files import write_text

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined
)
_TEMPLATES.globals["log"] = math.log


def write_page(path: Path, template: str, /, **values: object) -> None:
    write_text(path, _TEMPLATES.get_template(template).render(values))
