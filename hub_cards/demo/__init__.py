"""The playground: a static page in which a small agent runs."""

PAGE_FILE, ANIMATION_FILE = "index.html", "search.svg"
PAGE_MARKER = '<meta name="generator" content="tree-tasks demo">'
"""It tells our page from any other index.html."""
