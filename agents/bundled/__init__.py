"""The agents that ship with the package. Those made from a pretrained model are overlays on it."""

from pathlib import Path

_HERE = Path(__file__).parent
BUNDLED = _HERE / "small"
BUNDLED_GPT2 = _HERE / "gpt2"
BUNDLED_CHAT = _HERE / "chat"
BUNDLED_VARIED = _HERE / "varied"
OVERLAYS = {"bundled-gpt2": BUNDLED_GPT2, "bundled-chat": BUNDLED_CHAT, "bundled-varied": BUNDLED_VARIED}
REVISIONS = {
    "bundled": "sha256:72f24eb06673c93b",
    "bundled-gpt2": "sha256:814787f23f2c89af",
    "bundled-chat": "sha256:5f96d28ca3bf2abf",
    "bundled-varied": "sha256:00922138da2919aa",
}
"""These name the weights, so an evaluation of a bundled agent continues across releases. A test pins them."""
