"""How a model is loaded and how it acts, and what may be stored of those settings."""

import argparse
import hashlib
import json
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, fields
from pathlib import Path

from tree_tasks.cli.flags import Options, flag
from tree_tasks.errors import InputError, warn
from tree_tasks.game.searchers import SEARCHERS
from tree_tasks.interfaces.loading import INTERFACE_HELP, InterfaceInput
from tree_tasks.storage.files import JsonObject
from tree_tasks.text.prompts import MAX_EXAMPLES, Briefing, read_rules

RANKERS = ("encoder-dfs", "encoder-greedy", "encoder-rank")
"""Each may be followed by a colon and the name of a sentence encoder."""
BUILT_IN = (*SEARCHERS, *RANKERS, "bundled", "bundled-forget", "bundled-gpt2", "bundled-chat", "constructed")
MODEL_HELP = f"a folder, a Hub id, or one of {', '.join(BUILT_IN)}"
LOCAL_REPLY_TOKENS = 1024
"""A local model that writes more is stopped, and its episode counts as cut short."""
LOADING = ("revision", "trust_remote_code", "device", "dtype")
ENDPOINT = ("base_url", "api_key_env", "concurrency", "max_retries", "timeout")
PROMPT = ("examples", "rules_file", "chat_template_kwargs", "request_fields")
_JSON_OPTIONS = ("chat_template_kwargs", "request_fields")
_RESERVED_FIELD = re.compile("model|messages|tools|stream|n|(?i:api_?key|token|authorization)")
_SECRET_NAME = re.compile(r"auth|key|secret|pass|pwd|credential|cookie|header|bearer|signature|token$", re.I)
_PLAIN_TEXT = re.compile(r"[A-Za-z]?[a-z_ -]{0,15}|\(not stored; \w{6}\)")


def _parse_json_flag(text: str) -> object:
    """Return a flag's text parsed as JSON, or raise argparse's error with advice on quoting."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise argparse.ArgumentTypeError(
            """give JSON in single quotes, such as '{"name": false}'"""
        ) from None


@dataclass(frozen=True)
class AgentOptions(Options):
    """How a model is loaded and acts. Each field is a flag, and a keyword of `load_agent` and `evaluate`."""

    mode: str = flag(
        "auto",
        "parse a free reply, choose among whole actions, or choose among their tokens",
        choices=("auto", "generate", "likelihood", "constrained"),
    )
    examples: int = flag(0, "worked examples in the prompt", 0, MAX_EXAMPLES)
    temperature: float = flag(1.0, "sampling temperature; 0 is greedy", 0)
    max_new_tokens: int | None = flag(None, "a limit on each reply; a longer one loses the game", 1)
    batch_size: int | None = flag(None, "episodes that a local model plays at once", 1)
    revision: str | None = flag(None, "a branch, tag or commit of a Hub model")
    trust_remote_code: bool = flag(False, "run code that comes with a model")
    device: str = flag("auto", "cpu, cuda, mps and so on")
    dtype: str = flag("auto", "auto is float32 on a CPU", choices=("auto", "float32", "bfloat16", "float16"))
    base_url: str | None = flag(None, "an OpenAI-compatible endpoint that serves the models")
    api_key_env: str = flag("OPENAI_API_KEY", "the environment variable that holds its key")
    concurrency: int = flag(4, "requests in flight", 1, 1024)
    max_retries: int = flag(4, "retries after a 429, a 5xx or a time-out", 0)
    timeout: float = flag(120.0, "seconds to wait for a reply", 0.001)
    rules_file: str | None = flag(None, "your own rules, in place of ours; {k} is filled in")
    chat_template_kwargs: JsonObject | None = flag(
        None, "for the chat template, as JSON", type=_parse_json_flag
    )
    request_fields: JsonObject | None = flag(
        None, "more fields for each request, as JSON", type=_parse_json_flag
    )
    interface: InterfaceInput = flag(None, INTERFACE_HELP)

    def __post_init__(self) -> None:
        """Refuse malformed JSON options, reserved request fields, and modes that an endpoint lacks."""
        super().__post_init__()
        for name in _JSON_OPTIONS:
            if not isinstance(value := getattr(self, name), dict | None):
                raise InputError(f'{name} must map names to values, as in {{"name": false}}.')
            try:
                json.dumps(value, allow_nan=False)
            except (ValueError, TypeError, RecursionError) as error:
                raise InputError(f"{name} must be plain JSON: {error}.") from None
        for name in self.request_fields or ():
            if _RESERVED_FIELD.fullmatch(name):
                raise InputError(f"request_fields cannot set {name}: it is ours to set, or would be stored.")
        if self.base_url and self.mode not in ("auto", "generate"):
            raise InputError("an endpoint cannot score actions by likelihood; use mode generate.")

    def briefing(self) -> Briefing:
        """Return the number of worked examples and the user's own rules, which go into a prompt."""
        return Briefing(self.examples, self.rules_file and read_rules(self.rules_file))

    def prompt_settings(self) -> JsonObject:
        """Return the settings that shape the prompt, as results record them."""
        chosen = {name: getattr(self, name) for name in PROMPT if getattr(self, name) or name == "examples"}
        if self.rules_file:
            chosen["rules_file"] = Path(self.rules_file).name
        return without_secrets(chosen)

    def warn_unused(self, used: Container[str], by: str) -> None:
        """Warn that each option that was set, and is not among those `used`, has no effect on `by`."""
        for spec in fields(self):
            if spec.name not in used and getattr(self, spec.name) != spec.default:
                warn(f"{spec.name} has no effect on {by}.")


def loading_options(identity: Mapping[str, object]) -> set[str]:
    """Return the names of the options that affect loading. `revision` is among them only for a Hub model."""
    return set(LOADING) if identity.get("source") == "hub" else set(LOADING) - {"revision"}


def without_secrets(description: JsonObject) -> JsonObject:
    """Return a model's description with whatever could be a key hidden in the user's own fields."""
    cleaned = description | {
        name: _redacted(description[name]) for name in _JSON_OPTIONS if name in description
    }
    if sent := description.get("sent_fields"):
        own = {*description.get("request_fields", ()), "chat_template_kwargs"}
        cleaned["sent_fields"] = sent | {name: _redacted(sent[name], name) for name in own & sent.keys()}
    return cleaned


def _redacted(value: object, name: str = "") -> object:
    """Return a JSON value with a short hash in place of any text but short plain words.

    Under a name that suggests a secret nothing is kept, so such a key may change while a run goes on.
    """
    if _SECRET_NAME.search(name) and not isinstance(value, bool | None):
        return "(not stored)"
    if isinstance(value, Mapping):
        return {key: _redacted(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redacted(item) for item in value]
    if isinstance(value, str) and not _PLAIN_TEXT.fullmatch(value):
        return f"(not stored; {hashlib.sha256(value.encode(errors='replace')).hexdigest()[:6]})"
    return value


def secret_words(value: object) -> list[str]:
    """Return the words of a JSON value that are never stored, since a server's error may quote them."""
    stored = json.dumps(_redacted(value))
    words = re.findall(r'[^\s"\\]{7,}', json.dumps(value, ensure_ascii=False))
    return [word for word in words if word not in stored]
