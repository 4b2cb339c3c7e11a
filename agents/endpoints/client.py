"""Requests to an OpenAI-compatible endpoint: their replies, failures, waits and bill."""

import os
import re
import threading
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, cast
from urllib.parse import urlsplit

import openai

from agents.options import AgentOptions, secret_words
from tree_tasks.errors import InputError, first_line
from tree_tasks.interfaces.base import quoted
from tree_tasks.storage.files import JsonObject
from tree_tasks.text.replies import FailureCause, RequestError, failure_cause

if TYPE_CHECKING:
    from httpx2 import Response

MAX_WAIT = 120
"""In seconds. If a provider asks for more, the run stops."""
_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_AMOUNT = r"(\d++\.?+\d*+)(?![-:/]) ?(ms|[smhd]|)"
"""A number that is no part of a date, and the first letter of its unit."""
_WAIT = re.compile(
    r"(?:retry|try.again|wait|limit.reset)(?:.?(?:after|delay|for|in))?(?:[\W_]+(ms|s)[a-z]*)?"
    rf"""[\s\\"':=]+((?:{_AMOUNT}[a-z]*,? ?(?:and )?)+)"""
)
"""A wait such as `retry-after-ms: 20`, `"retrydelay": "20s"` or `try again in 1m30s`."""


class EndpointReply:
    """The first choice in a response's body, and the tokens that the endpoint counted."""

    def __init__(self, body: JsonObject) -> None:
        """Read the first choice's text, reasoning, calls and finish reasons, and the body's error and usage.

        Missing parts are empty or 0. `reply_tokens` includes reasoning that the provider counts apart.
        """
        self.choice: JsonObject = (body.get("choices") or [{}])[0]
        self.message: JsonObject = self.choice.get("message") or {}
        self.error = body.get("error") or self.choice.get("error")
        self.endings = [self.choice.get("finish_reason"), self.choice.get("native_finish_reason")]
        self.text = self.message.get("content") or ""
        """Without any reasoning that the provider set apart."""
        thoughts = [self.message.get("reasoning_content") or self.message.get("reasoning")]
        if not isinstance(parts := self.text, str):
            self.text = "".join(part.get("text") or "" for part in parts if part.get("type") == "text")
            thoughts += [part.get("thinking") for part in parts]
        self.reasoning = "\n".join(
            text if isinstance(text, str) else quoted(text) for text in thoughts if text
        )
        calls = self.message.get("tool_calls") or [{"function": self.message.get("function_call")}]
        self.calls: list[JsonObject] = [call for call in calls if call.get("function")]
        names = [str(body[key])[:200] for key in ("model", "system_fingerprint") if body.get(key)]
        self.served_by = " ".join(names) or "unnamed"

        usage = body.get("usage") or {}
        prompt, written, total = (
            usage.get(f"{part}_tokens") or 0 for part in ("prompt", "completion", "total")
        )
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        self.cached_tokens: int = cached or usage.get("prompt_cache_hit_tokens") or 0
        self.reasoning_tokens: int = (usage.get("completion_tokens_details") or {}).get(
            "reasoning_tokens"
        ) or 0
        if self.reasoning_tokens > written:  # Some providers count it apart.
            written += self.reasoning_tokens
        self.prompt_tokens: int = prompt
        self.reply_tokens: int = max(total - prompt, written)

    def true_status(self) -> int:
        """Return the HTTP status that the reply deserves, since one that came with a 200 may be a failure.

        That is the 4xx or 5xx code of an error in its body, 502 for any other error or an empty or aborted
        reply, and otherwise 200.
        """
        if self.error:
            code = str(self.error.get("code"))
            return int(code) if re.fullmatch(r"[45]\d\d", code) else 502
        is_worth_retrying = re.search("error|abort|cancel|insufficient", str(self.endings), re.I)
        return 502 if is_worth_retrying or not (self.message or any(self.endings)) else 200


class ChatClient:
    """Sends chats to one endpoint. The `openai` client does the retrying."""

    def __init__(self, options: AgentOptions) -> None:
        """Make a client for `base_url`, with the key in `api_key_env`. Refuse a URL that is not HTTP(S)."""
        url = urlsplit(options.base_url or "")
        if url.scheme not in ("http", "https") or not url.hostname:
            raise InputError("base_url must be a URL such as http://localhost:8000/v1.")
        self.url = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}"
        self.billed: int | None = 0
        """The tokens of all requests so far. None once a reply has come without its counts."""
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
        """Post a chat request, after any wait that the provider asked for, and return the reply.

        A failure raises `RequestError`. A wrong key, no credit or too long a wait raises `InputError`.
        """
        time.sleep(self._seconds_to_wait())
        try:
            answer = self._client.post("/chat/completions", body=body, cast_to=object)
        except openai.APIStatusError as error:
            self._seconds_to_wait()
            raise self._error_for(error) from None
        except openai.APIError as error:
            raise RequestError(str(error)) from error
        return EndpointReply(cast(JsonObject, answer))

    def _error_for(self, error: openai.APIStatusError) -> InputError | RequestError:
        """Return `InputError` for a wrong key or no credit, and `RequestError` for any other refused request.

        Any secret that the server quoted is masked.
        """
        status = error.status_code
        text = " ".join(error.response.text.split())
        for secret in filter(None, self._secrets):
            text = text.replace(secret, "***")
        failure = RequestError(f"HTTP {status} {text}", status, error.body)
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
        tokens = 0
        if response.status_code == 200:
            response.status_code = 502  # Unless its body can be read.
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                reply = EndpointReply(response.json())
                tokens = reply.prompt_tokens + reply.reply_tokens
                response.status_code = reply.true_status()
        has_failed = response.status_code >= 400
        with self._lock:
            if has_failed:
                self._not_before = max(self._not_before, _retry_time(response))
            if not has_failed and not tokens:
                self.billed = None
            elif self.billed is not None:
                self.billed += tokens
        is_final = has_failed and failure_cause(response.status_code, text) in (
            FailureCause.NO_CREDIT,
            FailureCause.BAD_CALL,
        )
        wait = self._not_before - time.time()
        if is_final or wait > MAX_WAIT:
            response.headers["x-should-retry"] = "false"
        elif wait > 0:  # The `openai` client reads a wait from the headers alone.
            response.headers["retry-after-ms"] = str(1000 * wait)

    def _seconds_to_wait(self) -> float:
        """Return the seconds left of the provider's wait. Raise `InputError` above `MAX_WAIT`."""
        seconds = max(self._not_before - time.time(), 0)
        if seconds > MAX_WAIT:
            raise InputError(
                f"{self.url} asks for a wait of {seconds / 60:.0f} minutes. Finished episodes are kept; run "
                "the same command after that to continue."
            ) from None
        return seconds


def _retry_time(response: "Response") -> float:
    """Return the Unix time at which the provider wants the next request, or 0 if it states none.

    A date in `retry-after` decides. Otherwise it is the latest wait in that header or, for a 429 or 503, in
    any header or the body.
    """
    retry_after = response.headers.get("retry-after", "")
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp()
    # A failure of another kind may quote what the model wrote, or tell of a limit that was not reached.
    is_busy = response.status_code in (429, 503)
    text = f"{dict(response.headers)} {response.text[:4000]}" if is_busy else f"retry after {retry_after}"
    times = [0.0]
    for unit, amounts, *_ in _WAIT.findall(text.lower().replace("milli", "m")):
        seconds = sum(float(amount) * _SECONDS[own or unit] for amount, own in re.findall(_AMOUNT, amounts))
        if seconds > 1e12:
            seconds /= 1000
        times.append(seconds if seconds > 1e9 else time.time() + seconds)  # So large a number is a Unix time.
    return max(times)
