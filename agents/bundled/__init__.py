"""The agents that ship with the package. Those made from a pretrained model are overlays on it."""

import os
from pathlib import Path

_HERE = Path(__file__).parent
BUNDLED = _HERE / "small"
BUNDLED_GPT2 = _HERE / "gpt2"
SMALL_AGENTS = {"bundled": BUNDLED, "bundled-forget": _HERE / "forget"}
OVERLAYS = {"bundled-gpt2": BUNDLED_GPT2, "bundled-chat": _HERE / "chat"}
REVISIONS = {
    "bundled": "sha256:72f24eb06673c93b",
    "bundled-forget": "sha256:f270b4ea56dfb4cb",
    "bundled-gpt2": "sha256:814787f23f2c89af",
    "bundled-chat": "sha256:962787ed4a34edfb",
}
"""These name the weights, so an evaluation of a bundled agent continues across releases. A test pins them."""


def folder_of(name: str | os.PathLike[str]) -> Path:
    """Return the folder of a bundled agent's name, or any other name as a path, which need not exist.

    A bundled overlay is assembled first, which may download its base model.
    """
    if overlay := OVERLAYS.get(str(name)):
        from agents.bundled.overlay import assembled  # It imports torch.

        return assembled(overlay)
    return SMALL_AGENTS.get(str(name)) or Path(name).expanduser()
