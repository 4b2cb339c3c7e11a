"""Ordinary words, and names made of them. words.txt holds common nouns that were picked from WordNet 3.0."""

import re
import zlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from string import ascii_letters
from typing import TypeVar

from tree_tasks.game.tasks import Stream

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
_MORE_STYLES = (
    *("{a}{b}", "{a}{B}", "_{a}_{b}", "{shared}_{a}", "{a}_{shared}", "{letter}{digits}", "{a}-{digits}"),
    *("{A} {shared} and other {b}s", "{phrase}", "{Phrase}", "{theme} {phrase}", "{Phrase} {theme}"),
)
"""For training alone: runs of digits, long titles, and siblings that begin or end alike."""
LINKS = "of to in for with on at by from into the a an or without as its near".split()
_ENDINGS = "txt py md json csv png pdf js html yaml log c go zip".split()


@cache
def words(*, held_out: bool = False) -> list[str]:
    """An eighth of them are held out of training, for the names of the benchmark `transfer`."""
    every = (Path(__file__).parent / "words.txt").read_text(encoding="utf-8").split()
    return [word for word in every if is_held_out(word) == held_out]


def is_held_out(word: str) -> bool:
    return zlib.crc32(word.encode()) % 8 == 0


def one_of(stream: Stream, choices: Sequence[T]) -> T:
    return choices[stream.below(len(choices))]


def is_drawn_name(name: str) -> bool:
    return bool(re.fullmatch(r"n[0-9]+", name))


def phrase(pool: Sequence[str], stream: Stream, most: int) -> str:
    """Up to `most` words of the pool, some with a mark or a small word between them."""
    text = one_of(stream, pool)
    for _ in range(stream.below(most)):
        word, link = one_of(stream, pool), one_of(stream, LINKS)
        text += one_of(stream, [*[f" {word}", f" {link} {word}"] * 4, f", {word}", f" ({word})", f"-{word}"])
    return text


def distinct_names(
    count: int, stream: Stream, *, held_out: bool = False, pool: Sequence[str] = ()
) -> list[str]:
    """Words, file names and phrases. Those of one call have one style, or now and then a mixture."""
    pool = pool or words(held_out=held_out)
    styles = _STYLES if held_out else _STYLES + _MORE_STYLES
    chosen = styles if stream.random() < 0.25 else [one_of(stream, styles)]
    more = Stream("names") if held_out else stream  # The benchmark's names must not depend on these draws.
    alike = {
        "shared": one_of(more, pool),
        "theme": phrase(pool, more, 3),
        "letter": one_of(more, ascii_letters),
    }
    names: dict[str, None] = {}
    while len(names) < count:
        a, b, title = one_of(stream, pool), one_of(stream, pool), phrase(pool, more, 5)
        parts = {"a": a, "b": b, "A": a.title(), "B": b.title(), "ending": one_of(stream, _ENDINGS)}
        parts |= {
            "phrase": title,
            "Phrase": title.title(),
            "digits": str(more.below(10 ** (3 + more.below(3)))),
        }
        name = one_of(stream, chosen).format(number=stream.below(100), **alike, **parts)
        names[f"{name} {len(names)}" if name in names and count > len(pool) // 4 else name] = None
    return list(names)
