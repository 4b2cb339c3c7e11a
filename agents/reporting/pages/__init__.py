"""Self-contained HTML pages and their SVG charts. Templates escape everything, and scripts only set text."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tree_tasks.storage.files import write_text

_SHARED = Path(__file__).parent


class LineChart(NamedTuple):
    """Named curves of shares from 0 to 1, which charts.svg draws.

    Evaluations use it because matplotlib would double the time of a small one.
    """

    x_label: str
    y_label: str
    curves: Mapping[str, Sequence[Sequence[float | None]]]
    """A point is an x and a share, which the two ends of an interval may follow."""
    ticks: Sequence[int]
    scale: Callable[[int], float]
    """Gives the place of an x on its axis, from 0 to 1."""


def write_page(path: Path, template: str | Path, /, **values: object) -> None:
    """Render a template to `path`. It is a file in this folder, or the path of one that may include those."""
    source = _SHARED / template
    write_text(path, _environment(source.parent).get_template(source.name).render(values))


@cache
def _environment(folder: Path) -> Environment:
    """Return the Jinja environment for the templates in `folder` and the shared ones."""
    return Environment(loader=FileSystemLoader([folder, _SHARED]), autoescape=True, undefined=StrictUndefined)
