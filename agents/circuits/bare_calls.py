"""The check that probes show what a chat model from elsewhere really reads and writes."""

from typing import cast

from agents.policies.base import Policy
from agents.rendering.base import Format
from agents.rendering.prompts import ChatPrompt
from tree_tasks import Episode, InputError, Move, Stream
from tree_tasks.game.moves import UNSCORED
from tree_tasks.text.prompts import sample_episode

TRIAL_REPLIES = 9


def require_bare_calls(policy: Policy, format: Format) -> None:
    """Refuse a chat model from elsewhere if probes would not show what it reads and writes in a game.

    Its prompt must be the same turn by turn as whole, and most of its moves must be nothing but a call.
    `policy` plays the model as `evaluate` does, and `format` renders the probes.
    """
    if not isinstance(policy.format, ChatPrompt):
        return
    games = [sample_episode(number % 3, policy.interface) for number in range(TRIAL_REPLIES)]
    for number, game in enumerate(games):
        game.stream = Stream("trial", number)
    moves = cast(list[Move], policy.begin(games)(list(range(len(games)))))
    others = []
    for game, move in zip(games, moves, strict=True):
        if move.reply in _bare_calls(policy, format, game):
            game.step(move)
            _bare_calls(policy, format, game)
        elif move.action is not None or move.error in UNSCORED:
            others.append(move.reply)
    if len(others) > len(games) / 2:
        raise InputError(
            f"the analysis reads replies that are only a call, but {policy.name} mostly writes others, "
            f"such as {others[0]!r:.80}; fine-tune it on calls alone, or switch its reasoning off with "
            "chat_template_kwargs."
        )


def _bare_calls(policy: Policy, format: Format, game: Episode) -> list[str]:
    """Return each call as the reply that a probe has. Refuse a probe that is not `evaluate`'s prompt."""
    prompt, (ids, calls) = policy.format.render(game).ids, format.render(game).latest()
    if [*ids, *calls[0]][: len(prompt)] != prompt:
        raise InputError(
            f"the chat template of {policy.name} writes a turn differently by its place in the "
            "chat, so the analysis cannot change one turn alone."
        )
    return format.tokenizer.batch_decode([[*ids, *call][len(prompt) : -1] for call in calls])
