"""Formats for models whose vocabulary has only the words of the interface `updown`, and their tokenizer.

The small model reads one token a word. The paper's reads one token for each transition.
"""

from functools import lru_cache, partial

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from agents.rendering.aliases import Aliases
from agents.rendering.base import Calls, Format, Rendering, Span, Tokens, Turn, opening_spans
from agents.rendering.encoding import start_of_text
from tree_tasks import InputError, Interface, Task, View
from tree_tasks.game.episode import Transcript
from tree_tasks.game.moves import STATUSES
from tree_tasks.interfaces.base import FORGET_CALL, UPDOWN, require_updown
from tree_tasks.text.prompts import move_text

PAD, BOS = "<pad>", "<bos>"
SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")

COMPACT_TEMPLATE = """\
{{- bos_token or eos_token -}}
{%- for message in messages if message.role != 'system' -%}
  {%- if message.tool_calls -%}
    {%- set call = message.tool_calls[0].function -%}
    {%- if call.name != 'up' and call.arguments is not mapping -%}
      {{- raise_exception('Give the arguments of down as a mapping, such as {"child": 2}.') -}}
    {%- endif -%}
    {%- generation -%}
      {{- ' up()' if call.name == 'up' else ' down(' ~ call.arguments.child ~ ')' -}}
    {%- endgeneration -%}
  {%- elif message.role == 'assistant' -%}
    {%- generation -%}{{- ' ' ~ message.content -}}{%- endgeneration -%}
  {%- elif message.content.startswith('error:') -%}
    {{- ' ' ~ message.content.split()[-2:] | join(' ') -}}
  {%- else -%}
    {{- ' ' ~ message.content -}}
  {%- endif -%}
{%- endfor -%}
"""
"""A chat template that writes a chat as the compact transcript."""


def keywords(k: int) -> list[str]:
    """Return the words that come before the names in the vocabulary, in the order of their ids."""
    return [PAD, BOS, *STATUSES, *map(str, UPDOWN.calls(View(k)))]


def build_tokenizer(k: int, name_pool: int, positions: int) -> PreTrainedTokenizerBase:
    """Return a tokenizer with one token for each keyword, and for each of the names n0, n1 and so on."""
    words = [*keywords(k), *(f"n{number}" for number in range(name_pool))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, words.index(BOS))]
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=BOS,
        pad_token=PAD,
        eos_token=PAD,
        padding_side="left",
        model_max_length=positions,
        model_input_names=["input_ids", "attention_mask"],
        chat_template=COMPACT_TEMPLATE,
    )
    accept_any_text(tokenizer)
    return tokenizer


def accept_any_text(tokenizer: PreTrainedTokenizerBase) -> None:
    """Change a tokenizer of words in place, so that it reads an unknown word as padding, for stock tools.

    A text that begins with an action is then decoded after a space, since `pipeline` joins it to the prompt.
    """
    backend = tokenizer.backend_tokenizer
    backend.model.unk_token = tokenizer.unk_token = tokenizer.unk_token or tokenizer.pad_token
    add_spaces = decoders.Replace(Regex(r"^(?=.)"), " ")
    drop_first_space = decoders.Replace(Regex(r"^ (?!up\(|down\()"), "")
    backend.decoder = decoders.Sequence([add_spaces, decoders.Fuse(), drop_first_space])


class WordFormat(Format):
    """The compact transcript with one token a word. The tokenizer has the keywords and `name_pool` names."""

    name = "compact"

    def __init__(self, tokenizer: PreTrainedTokenizerBase, k: int, name_pool: int) -> None:
        """Build the pool of names n0, n1 and so on, and encode the k + 1 calls, which must have tokens."""
        self.tokenizer = tokenizer
        self.k = k
        self.pool = frozenset(f"n{number}" for number in range(name_pool))
        self._vocabulary: dict[str, int] = tokenizer.get_vocab()
        self._start = tuple(start_of_text(tokenizer))
        self._encode = lru_cache(1 << 16)(self._encode_words)
        self._cached_turn = lru_cache(1 << 16)(self._turn_of_words)
        self.actions: Calls = tuple(self._encode(str(call)) for call in UPDOWN.calls(View(k)))
        self.can_forget = str(FORGET_CALL) in self._vocabulary
        self._with_forget = self.actions + ((self._encode(str(FORGET_CALL)),) if self.can_forget else ())

    def render(self, episode: Transcript) -> Rendering:
        """Return the episode's rendering, with aliases for unknown names. It takes only `updown`."""
        require_updown(episode.interface)
        calls = self.calls(episode.interface, View(self.k))
        return Rendering(episode, partial(self._turn, Aliases(episode.node_names, self.pool), calls))

    def calls(self, interface: Interface, view: View) -> Calls:
        """Return the token of each action. They are the same at every node."""
        may_forget = interface is not UPDOWN and FORGET_CALL in interface.calls(view)
        return self._with_forget if may_forget else self.actions

    def check(self, task: Task, *, whole: bool = True) -> None:
        """Refuse a task that is no plain tree of this k or, with `whole`, outgrows the pool of names."""
        task.require_plain(self.k)
        if whole and (nodes := len(task.names)) > len(self.pool):
            raise InputError(
                f"the tree has {nodes:,} nodes but the agent knows only {len(self.pool):,} names; "
                "to play it, limit the memory, as with --memory folded."
            )

    def _turn(self, aliases: Aliases, calls: Calls, episode: Transcript, number: int) -> Turn:
        """Render one turn as its move, status and aliased name. If aliases have run out, free unshown ones.

        There is no word for an error, so after a refused move the node just repeats.
        """
        status, name = episode.observations[number]
        if aliases.is_full:
            aliases.keep_only(episode)
        if number == 0:
            return self._cached_turn(calls, self._start, None, status, aliases[name])
        return self._cached_turn(calls, (), episode.steps[number - 1].move.action, status, aliases[name])

    def _turn_of_words(self, calls: Calls, start: Tokens, action: int | None, status: str, name: str) -> Turn:
        """Return the turn in which the action, if there is one, leads to that status and name."""
        move = () if action is None else self.actions[action]
        return Turn(move, start + self._encode(status) + self._encode(name), calls, self._label)

    def _label(self, seen: Tokens, turn: int) -> list[Span]:
        """Cut a turn's observation into its status and its name."""
        spans = []
        if turn == 0:
            spans = opening_spans(self._start)
            seen = seen[len(self._start) :]
        for kind, tokens in (("status", seen[:-1]), ("name", seen[-1:])):
            spans.append(Span(kind, turn, " ".join(self.tokenizer.convert_ids_to_tokens(tokens)), tokens))
        return spans

    def _encode_words(self, text: str) -> Tokens:
        """Return the token of each word, and refuse a word that has none."""
        if unknown := [word for word in text.split() if word not in self._vocabulary]:
            raise InputError(
                f"the agent has no token for {min(unknown)!r}; train it in a variant whose `words` list that."
            )
        return tuple(self._vocabulary[word] for word in text.split())


class TransitionFormat(WordFormat):
    """The paper's input: one token for each transition (previous node, previous action, node, status).

    The tokenizer only lists the words. A token's id has those four parts as its digits, and the paper's
    model takes it apart again. In the first transition, the fillers are `name_pool` and k + 1.
    """

    name = "transition"

    def __init__(self, tokenizer: PreTrainedTokenizerBase, k: int, name_pool: int) -> None:
        """Set up as `WordFormat` does, but with each action's own number as its token."""
        super().__init__(tokenizer, k, name_pool)
        self.actions = tuple((action,) for action in range(k + 1))
        self._with_forget = (*self.actions, (k + 1,))

    def _turn(self, aliases: Aliases, calls: Calls, episode: Transcript, number: int) -> Turn:
        """Render one turn as a single token that packs the previous node, the move, the node and its status.

        Raise `InputError` for an observation that is not a known status and name.
        """
        status, name = seen = episode.observations[number]
        if aliases.is_full:
            aliases.keep_only(episode)
        if status not in STATUSES or aliases[name] not in self.pool:
            raise InputError(f"the paper's model reads a status and a name, so it cannot read {str(seen)!r}.")
        previous, action = len(self.pool), None
        if number:
            previous = int(aliases[episode.observations[number - 1].name][1:])
            action = episode.steps[number - 1].move.action
        token = previous * (self.k + 2) + (self.k + 1 if action is None else action)
        token = token * len(self.pool) + int(aliases[name][1:])
        token = token * len(STATUSES) + STATUSES.index(status)
        return Turn((), (token,), calls, partial(_transition_span, episode))


def _transition_span(episode: Transcript, seen: Tokens, turn: int) -> list[Span]:
    """Label a turn's one token with the move and the observation that it stands for."""
    move = f"{move_text(episode, turn - 1)} " if turn else ""
    return [Span("transition", turn, f"{move}{episode.observations[turn]}", seen)]
