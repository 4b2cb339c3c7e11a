from agents.reporting.tables import Table
from agents.reporting.tables import escape_markdown as as_markdown  # noqa: F401  SHIM


def markdown_table(columns, rows):
    return Table(columns, list(rows)).markdown()
