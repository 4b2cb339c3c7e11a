"""Self-contained HTML pages. Templates escape everything, and scripts only set text."""

from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tree_tasks.storage.files import write_text

_SHARED = Path(__file__).parent


def write_page(path: Path, template: str | Path, /, **values: object) -> None:
    """Render a template to `path`. It is a file in this folder, or the path of one that may include those."""
    source = _SHARED / template
    write_text(path, _environment(source.parent).get_template(source.name).render(values))


@cache
def _environment(folder: Path) -> Environment:
    """Return the Jinja environment for the templates in `folder` and the shared ones."""
    return Environment(loader=FileSystemLoader([folder, _SHARED]), autoescape=True, undefined=StrictUndefined)
