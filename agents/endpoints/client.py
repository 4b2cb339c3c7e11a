"""Requests to an OpenAI-compatible endpoint: their replies, failures, waits and bill."""

import os
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, NamedTuple, cast
from urllib.parse import urlsplit

import openai

from agents.options import AgentOptions, secret_words
from tree_tasks.errors import InputError, first_line
from tree_tasks.storage.files import JsonObject
from tree_tasks.text.replies import BROKEN_FINISH, FailureCause, failure_cause

if TYPE_CHECKING:
    from httpx2 import Response

MAX_WAIT = 120
"""In seconds. If a provider asks for more, the run stops."""


class RequestError(Exception):
    """A request that got no plain answer. `attempt` is what the model wrote, where the provider says."""

    def __init__(self, text: str, status: int | None = None, attempt: str = "") -> None:
        super().__init__(text)
        self.status = status
        self.cause = failure_cause(status, text)
        self.attempt = attempt


class EndpointReply(NamedTuple):
    """What an endpoint answered to one request, and the tokens that it counted."""

    message: JsonObject
    text: str = ""
    """Without any reasoning that the provider set apart."""
    call: JsonObject | None = None
    cut_off: bool = False
    prompt_tokens: int = 0
    reply_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    served_by: str = ""
    """The model, and the fingerprint of the system, as the provider names them."""


class ChatClient:
    """Sends chats to one model. The `openai` client does the retrying."""

    def __init__(self, model: str, options: AgentOptions) -> None:
        url = urlsplit(options.base_url or "")
        if url.scheme not in ("http", "https") or not url.hostname:
            raise InputError("base_url must be a URL such as http://localhost:8000/v1.")
        self.url = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}"
        self.billed: int | None = 0
        """The tokens of all requests so far. None once a reply has come without its counts."""
        self._model = model
        self._key_name = options.api_key_env
        key = os.environ.get(self._key_name, "").strip()
        self._secrets = [key, *secret_words([options.request_fields, options.chat_template_kwargs])]
        self._not_before = 0.0
        self._lock = threading.Lock()
        self._client = openai.OpenAI(
            base_url=options.base_url,
            api_key=key or "none",
            max_retries=options.max_retries,
            timeout=options.timeout,
            http_client=openai.DefaultHttpxClient(event_hooks={"response": [self._on_response]}),
        )

    def send(self, body: JsonObject) -> EndpointReply:
        """Return the reply or raise `RequestError`. A wrong key, no credit or a long wait ends the run."""
        time.sleep(self._seconds_to_wait())
        try:
            answer = self._client.post(
                "/chat/completions", body={"model": self._model, **body}, cast_to=object
            )
        except openai.APIStatusError as error:
            self._seconds_to_wait()
            raise self._error_for(error) from None
        except openai.APIError as error:
            raise RequestError(str(error)) from error
        return _parse_reply(cast(JsonObject, answer))

    def _error_for(self, error: openai.APIStatusError) -> InputError | RequestError:
        """Return our error for a refused request, without any secret that the server quoted."""
        status = error.status_code
        text = " ".join(error.response.text.split())
        for secret in filter(None, self._secrets):
            text = text.replace(secret, "***")
        details = error.body if isinstance(error.body, dict) else {}
        failure = RequestError(f"HTTP {status} {text}", status, str(details.get("failed_generation") or ""))
        if failure.cause is FailureCause.NO_CREDIT:
            return InputError(
                f"{self.url} has no credit left ({first_line(failure)}). Finished episodes are kept; "
                "run the same command to continue."
            )
        if (
            status in (401, 403)
            and "moderation" not in text
            and failure.cause is not FailureCause.PROMPT_TOO_LONG
        ):
            return InputError(f"the endpoint refused the key in {self._key_name} (HTTP {status}).")
        return failure

    def _on_response(self, response: "Response") -> None:
        """Correct a response's status, note its cost and wait, and say whether it may be retried.

        An outage is retried even if it came with a 200, and a model never gets a second try.
        """
        text = response.read().decode(errors="replace")
        if response.status_code == 200:
            response.status_code = _true_status(response)
        has_failed = response.status_code >= 400
        tokens = 0
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            tokens = _billed_tokens(response.json()["usage"])
        with self._lock:
            if has_failed:
                self._not_before = max(self._not_before, _retry_time(response.headers))
            if not has_failed and not tokens:
                self.billed = None
            elif self.billed is not None:
                self.billed += tokens
        is_final = has_failed and failure_cause(response.status_code, text) in (
            FailureCause.NO_CREDIT,
            FailureCause.BAD_CALL,
        )
        if is_final or self._not_before - time.time() > MAX_WAIT:
            response.headers["x-should-retry"] = "false"

    def _seconds_to_wait(self) -> float:
        """Return how long the provider wants no request, and end the run if that is too long."""
        seconds = max(self._not_before - time.time(), 0)
        if seconds > MAX_WAIT:
            raise InputError(
                f"{self.url} asks for a wait of {seconds / 60:.0f} minutes. Finished episodes are kept; run "
                "the same command after that to continue."
            ) from None
        return seconds


def _retry_time(headers: Mapping[str, str]) -> float:
    """Return when the provider wants the next request, from a number of seconds or a date, or else 0."""
    for name, seconds in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return time.time() + float(headers[name]) * seconds
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp()
    return 0


def _true_status(response: "Response") -> int:
    """Return the status that a response with a 200 deserves, since its body may report a failure."""
    try:
        body = response.json()
        choice = (body.get("choices") or [{}])[0]
        if error := body.get("error") or choice.get("error"):
            code = str(error.get("code"))
            return int(code) if re.fullmatch(r"[45]\d\d", code) else 502
        finish = f"{choice.get('finish_reason')} {choice.get('native_finish_reason')}"
        if BROKEN_FINISH.search(finish):
            return 400 if re.search("model_length|context|content_filter", finish) else 502
        _parse_reply(body)
        return 200 if "length" in finish or isinstance(choice["message"], dict) else 502
    except (ValueError, LookupError, TypeError, AttributeError):
        return 502


def _parse_reply(body: JsonObject) -> EndpointReply:
    """Read the first choice and the token counts out of a response's body."""
    choice = body["choices"][0]
    message = choice.get("message") or {}
    text = message.get("content") or ""
    if not isinstance(text, str):
        text = "".join(part.get("text") or "" for part in text if part.get("type") == "text")
    call = (message.get("tool_calls") or [{"function": message.get("function_call")}])[0]
    usage = body.get("usage") or {}
    prompt_tokens = usage.get("prompt_tokens") or 0
    cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    served_by = [str(body[key])[:200] for key in ("model", "system_fingerprint") if body.get(key)]
    return EndpointReply(
        message,
        text,
        call if call.get("function") else None,
        choice.get("finish_reason") == "length",
        prompt_tokens,
        _billed_tokens(usage) - prompt_tokens,
        cached_tokens or usage.get("prompt_cache_hit_tokens") or 0,
        _reasoning_tokens(usage),
        " ".join(served_by) or "unnamed",
    )


def _billed_tokens(usage: JsonObject) -> int:
    """Return all tokens of one request. Some providers leave reasoning out of `completion_tokens`."""
    prompt, reply, total = (usage.get(f"{part}_tokens") or 0 for part in ("prompt", "completion", "total"))
    if _reasoning_tokens(usage) > reply:
        reply += _reasoning_tokens(usage)
    return max(total, prompt + reply)


def _reasoning_tokens(usage: JsonObject) -> int:
    return (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
