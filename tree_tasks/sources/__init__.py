"""Tasks as records, and reading them from files and datasets."""
