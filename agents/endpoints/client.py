"""Requests to an OpenAI-compatible endpoint, and who is to blame when one gives no plain answer."""

import json
import os
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

import openai

from agents.endpoints.secrets import hidden_texts
from agents.options import AgentOptions
from tree_tasks.errors import InputError, first_line
from tree_tasks.storage.files import JsonObject
from tree_tasks.text.faults import BROKEN_FINISH, Cause, cause_of
from tree_tasks.text.messages import Message

if TYPE_CHECKING:
    from httpx2 import Response


MAX_WAIT = 120
"""In seconds. If a provider asks for more, the run stops."""


class Failure(Exception):
    def __init__(self, text: str, status: int | None = None, attempt: str = "") -> None:
        super().__init__(text)
        self.status = status
        self.cause = cause_of(status, text)
        self.attempt = attempt
        """`attempt` is what the model wrote, where the provider says."""


class Reply(NamedTuple):
    message: Message
    text: str
    """Without any reasoning that the provider set apart."""
    call: JsonObject | None
    cut_off: bool
    prompt_tokens: int
    reply_tokens: int
    cached_tokens: int
    reasoning_tokens: int
    served_by: str
    """The model, and the fingerprint of the system, as the provider names them."""


class ChatClient:
    """The `openai` client does the retrying. `fields` go with every request."""

    def __init__(self, model: str, options: AgentOptions) -> None:
        url = urlsplit(options.base_url or "")
        if url.scheme not in ("http", "https") or not url.hostname:
            raise InputError("base_url must be a URL such as http://localhost:8000/v1.")
        self.url = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}"
        self._model, self._key_name = model, options.api_key_env
        key = os.environ.get(options.api_key_env, "").strip()
        self._secrets = [key, *hidden_texts([options.request_fields, options.chat_template_kwargs])]
        self.billed: int | None = 0
        """The tokens of all requests so far. None once a reply has come without its counts."""
        self._not_before = 0.0
        self._lock = threading.Lock()
        self._client = openai.OpenAI(
            base_url=options.base_url,
            api_key=key or "none",
            max_retries=options.max_retries,
            timeout=options.timeout,
            http_client=openai.DefaultHttpxClient(
                event_hooks={"response": [_correct_status, self._note_cost_and_wait]}
            ),
        )

    def send(self, body: JsonObject) -> Reply:
        """A wrong key, no credit, or a long wait ends the whole run."""
        self._stop_if_told_to_wait_long()
        time.sleep(max(self._not_before - time.time(), 0))
        try:
            response: Any = self._client.post(
                "/chat/completions", body={"model": self._model, **body}, cast_to=object
            )
        except openai.APIStatusError as error:
            self._stop_if_told_to_wait_long()
            text = " ".join(error.response.text.split())
            details = error.body if isinstance(error.body, dict) else {}
            for secret in filter(None, self._secrets):
                text = text.replace(secret, "***")
            text = f"HTTP {error.status_code} {text}"
            failure = Failure(text, error.status_code, str(details.get("failed_generation") or ""))
            if failure.cause is Cause.NO_CREDIT:
                raise InputError(
                    f"{self.url} has no credit left ({first_line(failure)}). Finished episodes are kept; "
                    "run the same command to continue."
                ) from None
            if (
                error.status_code in (401, 403)
                and "moderation" not in text
                and failure.cause is not Cause.PROMPT_TOO_LONG
            ):
                raise InputError(
                    f"the endpoint refused the key in {self._key_name} (HTTP {error.status_code})."
                ) from None
            raise failure from None
        except openai.APIError as error:
            raise Failure(str(error)) from error
        choice = response["choices"][0]
        usage = response.get("usage") or {}
        message: Any = choice.get("message") or {}
        content = message.get("content") or ""
        if not isinstance(content, str):
            content = "".join(part.get("text") or "" for part in content if part.get("type") == "text")
        calls = message.get("tool_calls") or [{"function": message.get("function_call")}]
        return Reply(
            message,
            content,
            calls[0] if calls[0].get("function") else None,
            choice.get("finish_reason") == "length",
            usage.get("prompt_tokens") or 0,
            _billed(usage) - (usage.get("prompt_tokens") or 0),
            (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            or usage.get("prompt_cache_hit_tokens")
            or 0,
            (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0,
            " ".join(str(response[key])[:200] for key in ("model", "system_fingerprint") if response.get(key))
            or "unnamed",
        )

    def _note_cost_and_wait(self, response: "Response") -> None:
        """It sees every response, also those that the client retries."""
        usage = None
        with suppress(ValueError, AttributeError):
            usage = response.json().get("usage")
        tokens = _billed(usage) if isinstance(usage, dict) else 0
        with self._lock:
            if response.status_code == 200 and not tokens:
                self.billed = None
            elif self.billed is not None:
                self.billed += tokens
            if response.status_code >= 400:
                self._not_before = max(self._not_before, _retry_time(response.headers))
        if self._not_before - time.time() > MAX_WAIT:
            response.headers["x-should-retry"] = "false"

    def _stop_if_told_to_wait_long(self) -> None:
        if (seconds := self._not_before - time.time()) > MAX_WAIT:
            raise InputError(
                f"{self.url} asks for a wait of {seconds / 60:.0f} minutes. Finished episodes are kept; run "
                "the same command after that to continue."
            ) from None


def _billed(usage: JsonObject) -> int:
    """Some providers leave reasoning out of `completion_tokens`."""
    prompt = usage.get("prompt_tokens") or 0
    reply = usage.get("completion_tokens") or 0
    reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
    return max(usage.get("total_tokens") or 0, prompt + reply + (reasoning if reasoning > reply else 0))


def _retry_time(headers: Mapping[str, str]) -> float:
    """When the provider wants the next request, from a number of seconds or a date. Otherwise 0."""
    for name, seconds in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return time.time() + float(headers[name]) * seconds
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp()
    return 0


def _correct_status(response: "Response") -> None:
    """Have the client retry an outage that came with a 200, and never give a model a second try."""
    text = response.read().decode(errors="replace")
    if response.status_code == 200:
        response.status_code = _true_status(text)
    if response.status_code >= 400 and cause_of(response.status_code, text) in (
        Cause.NO_CREDIT,
        Cause.BAD_CALL,
    ):
        response.headers["x-should-retry"] = "false"


def _true_status(text: str) -> int:
    try:
        body = json.loads(text)
        choice = (body.get("choices") or [{}])[0]
        if error := body.get("error") or choice.get("error"):
            code = str(error.get("code") if isinstance(error, dict) else "")
            return int(code) if re.fullmatch(r"[45]\d\d", code) else 502
        finish = f"{choice.get('finish_reason')} {choice.get('native_finish_reason')}"
        if BROKEN_FINISH.search(finish):
            return 400 if re.search("model_length|context|content_filter", finish) else 502
        message = (choice.get("message") or {}) if "length" in finish else choice["message"]
        content = message.get("content") or ""
        parts = [*(() if isinstance(content, str) else content), *(message.get("tool_calls") or ())]
        return 200 if all(isinstance(part, dict) for part in parts) else 502
    except (ValueError, LookupError, TypeError, AttributeError):
        return 502
