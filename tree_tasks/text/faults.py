"""Who is to blame when an endpoint gives no plain answer."""

import re
from enum import Enum, auto

from tree_tasks.game.moves import Move, Outcome
from tree_tasks.interfaces import Interface, View
from tree_tasks.text.replies import read_reply


class Cause(Enum):
    NO_CREDIT = auto()
    BAD_CALL = auto()
    REPLY_TOO_LONG = auto()
    PROMPT_TOO_LONG = auto()
    NEEDS_REASONING = auto()
    REFUSED = auto()
    OUTAGE = auto()


# Providers agree on no codes, so their words decide. The first match counts.
_WORDS = {
    Cause.NO_CREDIT: r"insufficient.(quota|balance|credit|funds)|credit balance|available credits",
    Cause.BAD_CALL: r"tool_use_failed|failed_generation|output_parse_failed|malformed.function.call|"
    r"(error parsing|failed to parse) tool.call|tool call validation|tokens remaining in message header|"
    r"python-call-list:|json(:| parser) could not parse",  # From `transformers serve`.
    Cause.REPLY_TOO_LONG: r"output limit was reached",
    Cause.PROMPT_TOO_LONG: r"context.(length|window|size)|maximum context|max.model.len|model_length|"
    r"too (long|many tokens)|context limit|inputs.? (tokens|must have less than)|input token count",
    Cause.NEEDS_REASONING: r"^(?=.*(missing|must|require|expected))"
    r".*(reasoning.(content|details)|thought.?signature|thinking.{0,3}block)",
}
BROKEN_FINISH = re.compile(
    "error|abort|cancel|content_filter|insufficient|malformed|model_length|context", re.I
)
"""Reasons for the end of a reply that make it a failure, though it came with a 200."""


def cause_of(status: int | None, text: str) -> Cause:
    found = Cause.NO_CREDIT if status == 402 else None
    found = found or next(
        (cause for cause, words in _WORDS.items() if re.search(words, text[:4000], re.I)), None
    )
    is_too_long = found is Cause.PROMPT_TOO_LONG and status == 403  # As Together answers.
    if found and (is_too_long or found in (Cause.NO_CREDIT, Cause.BAD_CALL)):
        return found
    return (found or Cause.REFUSED) if status in (400, 404, 413, 422) else Cause.OUTAGE


def move_after(cause: Cause, said: str, attempt: str, interface: Interface, view: View) -> Move:
    """What a failed request counts as. `attempt` is what the model wrote, where the provider says."""
    if cause in (Cause.BAD_CALL, Cause.REPLY_TOO_LONG):
        return read_reply(attempt, interface, view, cut_off=cause is Cause.REPLY_TOO_LONG)
    return Move(
        None, Outcome.CONTEXT_FULL if cause is Cause.PROMPT_TOO_LONG else Outcome.ENDPOINT_ERROR, said
    )


def unless_our_limit(move: Move, *, users_limit: int | None) -> Move:
    """A reply that was cut off is the model's mistake only under a limit that the user chose."""
    is_ours = move.error is Outcome.REPLY_CUT_OFF and users_limit is None
    return move._replace(error=Outcome.CUT_SHORT) if is_ours else move
