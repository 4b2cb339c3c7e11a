"""How a model is loaded and how it acts."""

import argparse
import json
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from agents.endpoints.secrets import without_secrets
from tree_tasks.errors import InputError, require_at_least, require_at_most, require_one_of, warn
from tree_tasks.game.searchers import SEARCHERS
from tree_tasks.interfaces.loading import INTERFACE_HELP, InterfaceInput
from tree_tasks.text.prompts import MAX_EXAMPLES, Briefing, read_rules

RANKERS = ("encoder-dfs", "encoder-greedy")
"""Each may be followed by a colon and the name of a sentence encoder."""
BUILT_IN = (*SEARCHERS, *RANKERS, "bundled", "bundled-gpt2", "bundled-chat", "constructed")
MODEL_HELP = f"a folder, a Hub id, or one of {', '.join(BUILT_IN)}"
MODES = ("auto", "generate", "likelihood", "constrained")
LOCAL_REPLY_TOKENS = 1024
"""A local model that writes more is stopped, and its episode counts as cut short."""
DTYPES = ("auto", "float32", "bfloat16", "float16")
LOADING = ("revision", "trust_remote_code", "device", "dtype")
ENDPOINT = ("base_url", "api_key_env", "concurrency", "max_retries", "timeout")
PROMPT = ("examples", "rules_file", "chat_template_kwargs", "request_fields")
_OUR_FIELDS = ("model", "messages", "tools", "stream", "n")


def json_object(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise argparse.ArgumentTypeError(
            """give JSON in single quotes, such as '{"name": false}'"""
        ) from None


def _flag(default: Any, kind: Any, text: str) -> Any:
    return field(default=default, metadata={"type": kind, "help": text})


@dataclass(frozen=True)
class AgentOptions:
    """Each field is a command-line flag, and a keyword of `load_agent` and `evaluate`."""

    mode: str = _flag(
        "auto", str, "generate (parse a free reply), likelihood (choose among whole actions) or constrained"
    )
    examples: int = _flag(0, int, "worked examples in the prompt")
    temperature: float = _flag(1.0, float, "sampling temperature; 0 is greedy")
    max_new_tokens: int | None = _flag(None, int, "a limit on each reply; a longer one loses the game")
    batch_size: int | None = _flag(None, int, "episodes that a local model plays at once")
    revision: str | None = _flag(None, str, "a branch, tag or commit of a Hub model")
    trust_remote_code: bool = _flag(False, bool, "run code that comes with a model")
    device: str = _flag("auto", str, "cpu, cuda, mps and so on")
    dtype: str = _flag("auto", str, "float32, bfloat16 or float16; auto is float32 on a CPU")
    base_url: str | None = _flag(None, str, "an OpenAI-compatible endpoint that serves the models")
    api_key_env: str = _flag("OPENAI_API_KEY", str, "the environment variable that holds its key")
    concurrency: int = _flag(4, int, "requests in flight")
    max_retries: int = _flag(4, int, "retries after a 429, a 5xx or a time-out")
    timeout: float = _flag(120.0, float, "seconds to wait for a reply")
    rules_file: str | None = _flag(None, str, "your own rules, in place of ours; {k} is filled in")
    chat_template_kwargs: dict[str, Any] | None = _flag(None, json_object, "for the chat template, as JSON")
    request_fields: dict[str, Any] | None = _flag(None, json_object, "more fields for each request, as JSON")
    interface: InterfaceInput = _flag(None, str, INTERFACE_HELP)

    def __post_init__(self) -> None:
        for name in ("chat_template_kwargs", "request_fields"):
            if not isinstance(getattr(self, name), dict | None):
                raise InputError(f'{name} must map names to values, as in {{"name": false}}.')
            try:
                json.dumps(getattr(self, name), allow_nan=False)
            except (ValueError, TypeError, RecursionError) as error:
                raise InputError(f"{name} must be plain JSON: {error}.") from None
        for name in self.request_fields or ():
            if name in _OUR_FIELDS or name.lower().replace("_", "") in ("apikey", "token", "authorization"):
                raise InputError(f"request_fields cannot set {name}: it is ours to set, or would be stored.")
        require_one_of(MODES, mode=self.mode)
        require_one_of(DTYPES, dtype=self.dtype)
        require_at_least(
            0, examples=self.examples, temperature=self.temperature, max_retries=self.max_retries
        )
        require_at_least(
            1, max_new_tokens=self.max_new_tokens, batch_size=self.batch_size, concurrency=self.concurrency
        )
        require_at_least(0.001, timeout=self.timeout)
        require_at_most(MAX_EXAMPLES, examples=self.examples)
        require_at_most(1024, concurrency=self.concurrency)
        if self.base_url and self.mode not in ("auto", "generate"):
            raise InputError("an endpoint cannot score actions by likelihood; use mode generate.")

    def briefing(self) -> Briefing:
        return Briefing(self.examples, self.rules_file and read_rules(self.rules_file))

    def prompt_settings(self) -> dict[str, Any]:
        """What results record. Their first prompt holds the rules themselves."""
        chosen = {name: getattr(self, name) for name in PROMPT if getattr(self, name) or name == "examples"}
        return without_secrets(chosen) | (
            {"rules_file": Path(self.rules_file).name} if self.rules_file else {}
        )

    def warn_unused(self, used: Container[str], by: str) -> None:
        for spec in fields(self):
            if spec.name not in used and getattr(self, spec.name) != spec.default:
                warn(f"{spec.name} has no effect on {by}.")


def loading_options(identity: Mapping[str, Any]) -> set[str]:
    """The options that had an effect on loading a model."""
    return set(LOADING) - (set() if identity.get("source") == "hub" else {"revision"})


def add_agent_flags(parser: argparse.ArgumentParser, only: tuple[str, ...] | None = None) -> None:
    group = parser.add_argument_group("model")
    for spec in fields(AgentOptions):
        if only is None or spec.name in only:
            kind, text = spec.metadata["type"], spec.metadata["help"]
            if kind is bool:
                group.add_argument(f"--{spec.name}", action="store_true", help=text)
            else:
                suffix = "" if spec.default is None else " (default %(default)s)"
                group.add_argument(f"--{spec.name}", type=kind, default=spec.default, help=text + suffix)


def agent_flags(args: argparse.Namespace) -> dict[str, Any]:
    return {spec.name: getattr(args, spec.name) for spec in fields(AgentOptions) if hasattr(args, spec.name)}
