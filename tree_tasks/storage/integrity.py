"""Whether a stored file is whole, as far as its own format can tell. Nothing in it is run."""

import json
import zipfile
from pathlib import Path

from safetensors import safe_open

from tree_tasks.errors import InputError


def damage(path: Path) -> str | None:
    """What is wrong with the file, if anything."""
    if not path.is_file():
        return "missing"
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "numpy")
        elif path.suffix in (".pt", ".pth"):
            with zipfile.ZipFile(path) as archive:
                return archive.testzip() and "damaged"
        elif path.suffix == ".parquet":
            import pyarrow.parquet

            pyarrow.parquet.read_metadata(path)
    except Exception:  # Each reader has errors of its own.
        return "damaged"
    return None


def require_intact(path: Path, remedy: str) -> None:
    if found := damage(path):
        raise InputError(f"{path} is {found}; {remedy}.")
