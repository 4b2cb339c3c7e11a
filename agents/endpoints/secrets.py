"""What may be stored of the fields that a user adds to requests."""

import hashlib
import re
from collections.abc import Iterator, Mapping

from agents.rollouts import Description

HIDDEN = "(not stored)"
_SECRET_NAME = re.compile(r"auth|key|secret|pass|pwd|credential|cookie|header|bearer|signature|token$", re.I)
_PLAIN = re.compile(r"[A-Za-z]?[a-z_ -]{0,15}|\(not stored; \w{6}\)")


def storable(value: object, name: str = "") -> object:
    """Numbers and short plain words stay. Other text could be a key, so a short hash takes its place.

    Under a name that suggests a secret nothing is kept, so such a key may change while a run goes on.
    """
    if _SECRET_NAME.search(name) and not isinstance(value, bool | None):
        return HIDDEN
    if isinstance(value, Mapping):
        return {key: storable(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [storable(item) for item in value]
    if isinstance(value, str) and not _PLAIN.fullmatch(value):
        return f"(not stored; {hashlib.sha256(value.encode(errors='replace')).hexdigest()[:6]})"
    return value


def without_secrets(description: Description) -> Description:
    """A model's description, which may come from a release that stored these fields as they were."""
    cleaned = dict(description)
    for name in description.keys() & {"request_fields", "chat_template_kwargs"}:
        cleaned[name] = storable(description[name])
    if sent := description.get("sent_fields"):
        own = {*description.get("request_fields", ()), "chat_template_kwargs"}
        cleaned["sent_fields"] = {
            name: storable(sent[name], name) if name in own else sent[name] for name in sent
        }
    return cleaned


def hidden_texts(value: object, name: str = "") -> Iterator[str]:
    """Each word of the text that `storable` hides, since a server's error may quote it."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from hidden_texts(item, name if _SECRET_NAME.search(name) else str(key))
    elif isinstance(value, str) and storable(value, name) != value:
        yield from (word for word in value.split() if len(word) > 6)
