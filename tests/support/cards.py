"""Running a model card's snippet as its reader would: in its folder, and without importing this package."""

import io
import random
import re
from contextlib import chdir, redirect_stdout
from typing import NamedTuple

import torch


class CardGame(NamedTuple):
    outcome: str
    lines: list[str]


def play_card(card, folder):
    assert "pip install" in card
    code = re.search(r"```python\n(.*?)```", card, re.S)[1]
    assert not re.search(r"(import|from) (tree_tasks|agents|training|hub_cards)", code)
    random.seed(0)
    torch.manual_seed(0)
    with chdir(folder), redirect_stdout(io.StringIO()) as output:
        exec(code, {})
    lines = output.getvalue().splitlines()
    assert all(
        re.fullmatch(r"(up\(\)|down\(\d\)) (open|dead_end|goal) n\d+|forget\(\)|Lost: .*", line)
        for line in lines
    )
    return CardGame("goal" if " goal " in lines[-1] else lines[-1][:4].lower(), lines)
