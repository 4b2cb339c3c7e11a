"""Reading a local model's reply: by its family's response template, and else by our patterns."""

from contextlib import suppress

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import Move
from tree_tasks.storage.files import JsonObject
from tree_tasks.text.calls import read_call
from tree_tasks.text.replies import THOUGHT_END, THOUGHT_START, read_reply, without_reasoning

_PROSE = "Well, up() is wrong, down(1) too."


class ReplyReader:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        config: PreTrainedConfig | None,
        *,
        tools: bool,
        strict: bool = False,
    ) -> None:
        """`strict` takes only what the template reads, as a server does."""
        self._tokenizer, self._strict = tokenizer, strict
        self._template = response_template(tokenizer, config) if tools else None
        if self._call("", _PROSE):  # LFM2's takes a call after any comma.
            self._template = None

    def read(self, prompt: str, text: str, ending: str | None, episode: Episode) -> Move:
        """`ending` is the token that the model stopped with, or None if it was cut off."""
        interface = episode.interface
        view = episode.view()
        tail = THOUGHT_END.split(prompt[-20:])[-1]
        opened = found[0] if (found := THOUGHT_START.search(tail)) else ""  # Some templates do that for it.
        if ending is not None and (call := self._call(prompt, text + ending)):
            function, content = call
            move = read_call(function.get("name"), function.get("arguments"), interface, view)
            # A template may miss reasoning that was never opened, or never closed.
            beside = without_reasoning(content)
            if (
                (self._strict or not move.error)
                and (beside == content or text.lstrip().startswith(content))
                and without_reasoning(opened + text).strip()
            ):
                return move._replace(reply=text, content=beside)
        searched = "" if self._strict and self._template else f"{opened}{text}\n{ending or ''}"
        return read_reply(searched, interface, view, cut_off=ending is None)._replace(reply=text)

    def _call(self, prompt: str, reply: str) -> tuple[JsonObject, str] | None:
        """The first call, and the text beside it."""
        with suppress(ValueError, TypeError, LookupError, AttributeError):
            if self._template:
                message = self._tokenizer.parse_response(reply, self._template, prefix=prompt)
                return dict(message["tool_calls"][0]["function"]), str(message.get("content") or "")
        return None


def response_template(
    tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig | None
) -> dict[str, object] | None:
    """The tokenizer's own, or TRL's for its chat template, or that of transformers for its family."""
    from transformers.cli.serving.utils import get_response_template
    from trl.chat_template_utils import add_response_schema

    if getattr(tokenizer, "response_template", None) is None:
        with suppress(ValueError):
            add_response_schema(tokenizer)
    return get_response_template(tokenizer, config or PreTrainedConfig())
