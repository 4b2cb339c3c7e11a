"""Records from Parquet files and `datasets` datasets, local or on the Hub.

`datasets` says which files make a split. We read each file alone, since it would force the
schema of the first on the rest, and deeper trees nest differently.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow.parquet as pq

from tree_tasks.errors import InputError, first_line, warn
from tree_tasks.sources.text_files import Located, json_records
from tree_tasks.storage.files import JsonObject
from tree_tasks.storage.folders import CARD_FILE

Splits = Mapping[str, Callable[[], Located]]


def open_dataset(name: str, config: str | None, revision: str | None) -> Splits | Callable[[], Located]:
    """A reader for each split, or just one if the dataset was saved without splits."""
    folder = Path(name)
    with _failing_as(name):
        if any((folder / marker).exists() for marker in ("dataset_dict.json", "state.json")):
            if config:
                warn(f"dataset_config has no effect, since {name} has no configurations.")
            saved = datasets.load_from_disk(name)
            if not isinstance(saved, dict):
                return partial(_rows, name, saved)
        elif folder.is_dir():
            return {split: partial(_files, paths) for split, paths in _local_files(folder, config).items()}
        elif (builder := datasets.load_dataset_builder(name, config, revision=revision)).name == "json":
            return {
                str(split): partial(_hub_files, urls) for split, urls in builder.config.data_files.items()
            }
        else:
            saved = datasets.load_dataset(name, config, revision=revision)
    return {str(split): partial(_rows, name, rows) for split, rows in saved.items()}


def parquet_records(path: Path) -> Located:
    def rows() -> Iterator[JsonObject]:
        with path.open("rb") as file:
            table = pq.ParquetFile(file)
            features = datasets.Features.from_arrow_schema(table.schema_arrow)
            for batch in table.iter_batches(256):
                yield from map(features.decode_example, batch.to_pylist())

    return _rows(str(path), rows())


def _local_files(folder: Path, config: str | None) -> dict[str, list[Path]]:
    """`datasets` takes a folder's name for a pattern, so it is shown empty stand-ins under a plain one."""
    originals: dict[Path, Path] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for path in filter(Path.is_file, folder.rglob("*")):
            stem, dot, suffixes = path.name.partition(".")
            stand_in = (
                Path(scratch).resolve() / path.parent.relative_to(folder) / f"{stem}{dot}{suffixes.lower()}"
            )
            stand_in.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, stand_in) if path.name == CARD_FILE else stand_in.touch()
            originals[stand_in] = path
        try:
            builder = datasets.load_dataset_builder(scratch, config)
        except Exception as error:
            raise ValueError(str(error).replace(scratch, str(folder))) from error
    return {
        str(split): [originals[Path(name)] for name in names]
        for split, names in builder.config.data_files.items()
    }


def _files(paths: list[Path]) -> Located:
    for path in paths:
        if path.suffix.lower() == ".arrow":
            yield from _rows(str(path), datasets.Dataset.from_file(str(path)))
        elif path.suffix.lower() == ".parquet":
            yield from parquet_records(path)
        else:
            yield from json_records(path, str(path))


def _hub_files(urls: list[str]) -> Located:
    for url in urls:
        with _failing_as(url):
            path = datasets.DownloadManager().download(url)
        yield from json_records(Path(path), url)


def _rows(name: str, rows: Iterable[Any]) -> Located:
    with _failing_as(name):
        for number, row in enumerate(rows, 1):
            yield f"{name} row {number}", row


@contextmanager
def _failing_as(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # `datasets` raises many unrelated types for what it cannot open.
        raise InputError(f"cannot open the dataset {name}: {first_line(error)}") from error
