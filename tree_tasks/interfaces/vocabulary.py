"""Ordinary words, and names made of them. words.txt holds common nouns that were picked from WordNet 3.0.

Its licence is in tree_tasks/THIRD_PARTY_NOTICES.txt.
"""

import re
import zlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from string import ascii_letters

from tree_tasks.game.tasks import Stream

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
    """Return the words for training, or the eighth that is held out for the benchmark `transfer`."""
    every = (Path(__file__).parent / "words.txt").read_text(encoding="utf-8").split()
    return [word for word in every if is_held_out(word) == held_out]


def is_held_out(word: str) -> bool:
    """Say whether a word is kept out of training."""
    return zlib.crc32(word.encode()) % 8 == 0


def is_drawn_name(name: str) -> bool:
    """Say whether a name looks like those of drawn trees, such as `n17`."""
    return bool(re.fullmatch(r"n[0-9]+", name))


def phrase(pool: Sequence[str], stream: Stream, most: int) -> str:
    """Draw a phrase of 1 to `most` words of the pool, some with a mark or a small word between them."""
    text = stream.choice(pool)
    for _ in range(stream.below(most)):
        word, link = stream.choice(pool), stream.choice(LINKS)
        text += stream.choice([*[f" {word}", f" {link} {word}"] * 4, f", {word}", f" ({word})", f"-{word}"])
    return text


def distinct_names(
    count: int, stream: Stream, *, held_out: bool = False, pool: Sequence[str] = ()
) -> list[str]:
    """Draw `count` different node names: words, file names or phrases, mostly of one style.

    Their words come from `pool`, or else from those for training or, if `held_out`, those for the benchmark.
    """
    pool = pool or words(held_out=held_out)
    styles = _STYLES if held_out else _STYLES + _MORE_STYLES
    chosen = styles if stream.random() < 0.25 else [stream.choice(styles)]
    # The benchmark's names must not depend on the draws that only training's styles need.
    extra_stream = Stream("names") if held_out else stream
    alike = {
        "shared": extra_stream.choice(pool),
        "theme": phrase(pool, extra_stream, 3),
        "letter": extra_stream.choice(ascii_letters),
    }
    names: dict[str, None] = {}
    while len(names) < count:
        a, b, title = stream.choice(pool), stream.choice(pool), phrase(pool, extra_stream, 5)
        parts = {"a": a, "b": b, "A": a.title(), "B": b.title(), "ending": stream.choice(_ENDINGS)}
        parts |= {
            "phrase": title,
            "Phrase": title.title(),
            "digits": str(extra_stream.below(10 ** (3 + extra_stream.below(3)))),
        }
        name = stream.choice(chosen).format(number=stream.below(100), **alike, **parts)
        if name in names and count > len(pool) // 4:  # Drawing again might never end.
            name = f"{name} {len(names)}"
        names[name] = None
    return list(names)
