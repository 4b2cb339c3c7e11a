"""Ordinary words, and names made of them. words.txt holds common nouns that were picked from WordNet 3.0."""

import re
import zlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TypeVar

from tree_tasks.game.streams import Stream

T = TypeVar("T")
_STYLES = (
    *["{a}"] * 3,
    "{A}",
    "{a} {b}",
    "{A} {B}",
    "{a}_{b}",
    "{a}-{b}",
    "{a}.{ending}",
    "{a}{number}",
    "{a}_{b}.{ending}",
    "{A} of the {b}",
)
_MORE_STYLES = ("{a}{b}", "{a}{B}", "_{a}_{b}", "{shared}_{a}", "{A} {shared} and other {b}s")
"""For training alone: words of several tokens, and siblings that begin alike."""
_ENDINGS = "txt py md json csv png pdf js html yaml log c go zip".split()


@cache
def words(*, held_out: bool = False) -> list[str]:
    """An eighth of them are held out of training, for the names of the benchmark `transfer`."""
    every = (Path(__file__).parent / "words.txt").read_text(encoding="utf-8").split()
    return [word for word in every if (zlib.crc32(word.encode()) % 8 == 0) == held_out]


def one_of(stream: Stream, choices: Sequence[T]) -> T:
    return choices[stream.below(len(choices))]


def is_drawn_name(name: str) -> bool:
    return bool(re.fullmatch(r"n[0-9]+", name))


def distinct_names(count: int, stream: Stream, *, held_out: bool = False) -> list[str]:
    """Words, file names and phrases. Those of one call have one style, or now and then a mixture."""
    pool = words(held_out=held_out)
    styles = _STYLES if held_out else _STYLES + _MORE_STYLES
    chosen = styles if stream.random() < 0.25 else [one_of(stream, styles)]
    shared = "" if held_out else one_of(stream, pool)
    names: dict[str, None] = {}
    while len(names) < count:
        a, b = one_of(stream, pool), one_of(stream, pool)
        parts = {"a": a, "b": b, "A": a.title(), "B": b.title(), "ending": one_of(stream, _ENDINGS)}
        name = one_of(stream, chosen).format(number=stream.below(100), shared=shared, **parts)
        names[f"{name} {len(names)}" if name in names and count > len(pool) // 4 else name] = None
    return list(names)
