"""Each fast way of running a model is held equal to a plain forward pass."""

import random

import pytest
import torch

from agents import load_agent, rollout
from agents.formats.compact import CompactFormat, Transcript
from agents.formats.vocabulary import COMPACT_TEMPLATE
from agents.inference.decoder import Decoder
from agents.inference.models import load_model
from agents.policies.action_trie import ActionTrie, sample
from agents.policies.constrained import ConstrainedPolicy
from agents.policies.prompted import action_log_likelihoods
from agents.small import fast_path
from tests.support.models import episodes, random_agent
from tree_tasks import Episode, InputError, chat_messages, task_from_record


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neo", "llama", "mistral", "opt", "cohere"])
@pytest.mark.parametrize("context", [None, 70])
def test_cached_decoding_survives_ragged_growth_rewrites_and_finished_rows(
    tiny_lm, kind, context, monkeypatch
):
    monkeypatch.setattr("agents.inference.decoder.PREFILL_TOKENS", 16)
    model, rng = load_model(tiny_lm(kind)).model, random.Random(0)
    if context:
        monkeypatch.setattr("agents.inference.decoder.context_length", lambda _: context)
    decoder = Decoder(model)
    sequences = {row: [5, 6, 7, *rng.choices(range(300), k=1 + 9 * row)] for row in range(5)}
    for turn in range(14):
        counts = [rng.randrange(3) if row else 1 for row in sequences]
        plain = [
            model(torch.tensor([ids])).logits[0, len(ids) - count :]
            for ids, count in zip(sequences.values(), counts, strict=True)
        ]
        torch.testing.assert_close(decoder.logits(sequences, counts), torch.cat(plain), atol=2e-4, rtol=1e-4)
        if turn in (3, 8):
            del sequences[list(sequences)[1]]
        for row, ids in sequences.items():
            sequences[row] = (
                ids[: max(len(ids) - rng.choice([0, 0, 3]), 3)] + rng.choices(range(300), k=rng.randrange(9))
            )[:70]


def test_the_rules_and_earlier_turns_are_run_once(tiny_lm):
    agent, fed = load_agent(tiny_lm("gpt2")), []
    agent._model.transformer.wte.register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].numel()))
    games = rollout(agent, episodes(2, 8, lenient=True))
    assert sum(fed) < sum(game.prompt_tokens for game in games) / 10


def test_a_model_with_another_kind_of_cache_is_refused(tiny_lm):
    with pytest.raises(InputError, match=r"mamba.*base_url"):
        load_agent(tiny_lm("mamba"))


def test_likelihoods_are_those_of_whole_actions(tiny_lm):
    model, tokenizer, _ = load_model(tiny_lm("llama"))
    actions, prompts = CompactFormat(tokenizer, 12).actions, {0: [3, 4, 5], 1: [3, 9, 8, 7, 6]}
    scores = action_log_likelihoods(Decoder(model), prompts, actions)
    for row, prompt in prompts.items():
        for action, tokens in enumerate(actions):
            log_probs = (
                model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            )
            assert scores[row, action] == pytest.approx(
                float(log_probs[range(len(tokens)), tokens].sum()), abs=1e-4
            )


@torch.enable_grad()
def test_the_fast_forward_has_the_stock_outputs_and_gradients():
    model, _ = random_agent()
    assert fast_path.applies_to(model)
    assert not fast_path.applies_to(random_agent(num_layers=3)[0])
    ids, positions = torch.randint(30, (4, 20)), torch.randint(20, (4, 6))
    active, weights = (
        torch.rand(4, 6) < 0.7,
        [weight for weight in model.transformer.parameters() if weight.requires_grad],
    )
    fast = fast_path.hidden_states(model, ids, positions, active)
    stock = model.transformer(ids)[0][torch.arange(4)[:, None], positions][active]
    torch.testing.assert_close(fast, stock, atol=1e-5, rtol=1e-5)
    direction = torch.randn_like(fast)
    torch.testing.assert_close(
        *(torch.autograd.grad(out, weights, direction) for out in (fast, stock)), atol=1e-4, rtol=1e-4
    )


def test_the_fast_decoder_plays_the_same_games_at_any_batch_size():
    model, tokenizer = random_agent()
    compact, played = CompactFormat(tokenizer, 3, name_pool=128), []
    for fast, batch_size in [(True, 128), (True, 7), (False, 128)]:
        policy = ConstrainedPolicy(model, compact, fast=fast)
        policy.batch_size = batch_size
        played.append([game.steps for game in rollout(policy, episodes(2, 40, lenient=True, name_pool=128))])
    assert played[0] == played[1] == played[2]
    assert max(map(len, played[0])) > 40 > min(map(len, played[0]))


def test_the_chat_template_renders_the_ids_that_the_policy_reads(tiny_lm):
    game = rollout(load_agent("random"), episodes(2, 3, lenient=True, name_pool=128))[2]
    assert any(step.error for step in game.steps)
    small = random_agent()[1]
    assert (
        small.apply_chat_template(chat_messages(game))["input_ids"]
        == Transcript(CompactFormat(small, 3, name_pool=128), game).ids()
    )
    game = rollout(load_agent("dfs"), episodes(2, 1))[0]
    other = load_model(tiny_lm("gpt2")).tokenizer
    assert (
        other.apply_chat_template(chat_messages(game), chat_template=COMPACT_TEMPLATE)["input_ids"]
        == Transcript(CompactFormat(other, 3), game).ids()
    )


def test_unknown_names_become_distinct_known_ones():
    task = task_from_record(
        {
            "tree": {"name": "hall", "children": [{"name": name} for name in ("n0", "up()", "n999")]},
            "goal": "n999",
        }
    )
    compact = CompactFormat(random_agent()[1], 3, name_pool=128)
    assert compact.names(task) == ("n1", "n0", "n2", "n3")
    assert compact.tokenizer.decode(Transcript(compact, Episode(task)).ids()) == "<bos> open n1"


def test_the_trie_branches_only_where_spellings_part():
    trie = ActionTrie([(1, 9), (2, 3, 4, 9), (2, 3, 5, 9)])
    assert [(branch.stem, branch.options) for branch in trie.branches] == [([], [1, 2]), ([2, 3], [4, 5])]
    assert trie.paths == [[(0, 0)], [(0, 1), (1, 0)], [(0, 1), (1, 1)]]


def test_sampling_follows_the_tempered_distribution():
    logits, draws = (
        torch.tensor([0.0, -1e9, 1.0, 2.0]).expand(1000, -1),
        [index / 1000 for index in range(1000)],
    )
    assert (sample(logits, draws, 2.0).bincount() / 1000).tolist() == pytest.approx(
        (logits[0] / 2).softmax(0).tolist(), abs=0.002
    )
    assert set(sample(logits, draws, 0).tolist()) == {3}
