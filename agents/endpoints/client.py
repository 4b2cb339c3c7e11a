"""Requests to an OpenAI-compatible endpoint, and who is to blame when one gives no plain answer."""

import json
import os
import re
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import openai

from agents.endpoints.secrets import hidden_texts
from agents.options import AgentOptions
from tree_tasks.errors import InputError, first_line
from tree_tasks.text.faults import BROKEN_FINISH, Cause, cause_of
from tree_tasks.text.messages import Message


class Failure(Exception):
    def __init__(self, text: str, status: int | None = None, attempt: str = "") -> None:
        super().__init__(text)
        self.status, self.cause, self.attempt = status, cause_of(status, text), attempt
        """`attempt` is what the model wrote, where the provider says."""


class Reply(NamedTuple):
    message: Message
    text: str
    """Without any reasoning that the provider set apart."""
    call: dict[str, Any] | None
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
        self._client = openai.OpenAI(
            base_url=options.base_url,
            api_key=key or "none",
            max_retries=options.max_retries,
            timeout=options.timeout,
            http_client=openai.DefaultHttpxClient(event_hooks={"response": [_correct_status]}),
        )

    def send(self, body: dict[str, Any]) -> Reply:
        """A wrong key, or no credit, ends the whole run."""
        try:
            response: Any = self._client.post(
                "/chat/completions", body={"model": self._model, **body}, cast_to=object
            )
        except openai.APIStatusError as error:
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
            if error.status_code in (401, 403) and "moderation" not in text:
                raise InputError(
                    f"the endpoint refused the key in {self._key_name} (HTTP {error.status_code})."
                ) from None
            raise failure from None
        except openai.APIError as error:
            raise Failure(str(error)) from error
        choice, usage = response["choices"][0], response.get("usage") or {}
        message, content = choice["message"], choice["message"].get("content") or ""
        if not isinstance(content, str):
            content = "".join(part.get("text") or "" for part in content if part.get("type") == "text")
        calls = message.get("tool_calls") or [{"function": message.get("function_call")}]
        return Reply(
            message,
            content,
            calls[0] if calls[0].get("function") else None,
            choice.get("finish_reason") == "length",
            usage.get("prompt_tokens") or 0,
            usage.get("completion_tokens") or 0,
            (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            or usage.get("prompt_cache_hit_tokens")
            or 0,
            (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0,
            " ".join(str(response[key])[:200] for key in ("model", "system_fingerprint") if response.get(key))
            or "unnamed",
        )


def _correct_status(response: Any) -> None:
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
        content = choice["message"].get("content") or ""
        parts = [*(() if isinstance(content, str) else content), *(choice["message"].get("tool_calls") or ())]
        return 200 if all(isinstance(part, dict) for part in parts) else 502
    except (ValueError, LookupError, TypeError, AttributeError):
        return 502
