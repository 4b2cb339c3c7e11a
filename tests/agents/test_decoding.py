"""Each fast way of running a model is held equal to a plain forward pass."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from agents import AgentOptions, load_agent, rollout
from agents.decoding.decoder import Decoder, check_cache, decoder_class
from agents.families import fast_path
from agents.families.backbones import Backbone
from agents.families.loading import load_model
from agents.policies.action_trie import ActionTrie, sample
from agents.policies.constrained import ConstrainedPolicy
from agents.policies.likelihood import action_log_likelihoods
from agents.rendering.aliases import Aliases
from agents.rendering.text import CompactFormat
from agents.rendering.words import COMPACT_TEMPLATE, WordFormat
from agents.rollouts import turns
from tests.support.models import KINDS, episodes, random_agent, save_tiny_lm
from tree_tasks import Episode, InputError, View, chat_messages, task_from_record
from tree_tasks.interfaces.base import UPDOWN


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
FAMILIES = {kind: (kind, {}) for kind in KINDS} | {
    "longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 30}),
    "yarn": (
        "llama",
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 30}},
    ),
    "dynamic": (
        "llama",
        {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 70},
    ),
    "llama4_text": ("llama4_text", {"attention_chunk_size": 8, "floor_scale": 8, "no_rope_layers": [1, 0]}),
}


@pytest.mark.parametrize(
    ("family", "context"),
    [*((family, None) for family in FAMILIES), ("gpt2", 70), ("gpt_neo", 70), ("mistral", 70)],
)
def test_cached_decoding_survives_ragged_growth_rewrites_and_finished_rows(
    tmp_path, family, context, monkeypatch
):
    monkeypatch.setattr("agents.decoding.decoder.PREFILL_TOKENS", 16)
    kind, changes = FAMILIES[family]
    model, rng = load_model(save_tiny_lm(tmp_path, kind, **changes)).model, random.Random(0)
    if context:
        monkeypatch.setattr("agents.decoding.decoder.context_length", lambda _: context)
    check_cache(model)
    decoder = decoder_class(model)(model)
    assert (type(decoder) is Decoder) != (
        family in ("mamba", "lfm2", "qwen3_5_text", "longrope", "llama4_text")
    )
    sequences = {row: [5, 6, 7, *rng.choices(range(300), k=(1 + 9 * row if row else 20))] for row in range(5)}
    for turn in range(13):
        counts = [rng.randrange(3) if row else 1 for row in sequences]
        plain = [
            model(torch.tensor([ids])).logits[0, len(ids) - count :]
            for ids, count in zip(sequences.values(), counts, strict=True)
        ]
        torch.testing.assert_close(decoder.logits(sequences, counts), torch.cat(plain), atol=2e-4, rtol=1e-4)
        if turn in (3, 8):
            del sequences[list(sequences)[1]]
        if turn == 11:
            sequences[1] = [5, 6, 7, 8]  # A row may come back.
        for row, ids in sequences.items():
            dropped, added = (rng.choice([0, 0, 3]), rng.randrange(9)) if row and turn % 3 else (0, 1)
            sequences[row] = (ids[: max(len(ids) - dropped, 3)] + rng.choices(range(300), k=added))[:70]


def test_the_rules_and_earlier_turns_are_run_once(tiny_lm):
    agent, fed = load_agent(tiny_lm("gpt2")), []
    agent.model.transformer.wte.register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].numel()))
    games = rollout(agent, episodes(1, 8, lenient=True))
    assert sum(fed) < sum(game.prompt_tokens for game in games) / 10


def test_a_model_whose_cache_changes_its_logits_is_refused(tiny_lm):
    model = load_model(tiny_lm("gpt2")).model
    model.transformer.wte.register_forward_hook(lambda _, __, output: output * output.shape[1])
    with pytest.raises(InputError, match=r"gpt2 models give other logits.*base_url"):
        check_cache(model)


@pytest.mark.parametrize("dtype", ["auto", "bfloat16", "float16"])
def test_precision_is_that_of_from_pretrained(tiny_lm, tmp_path, dtype):
    model, tokenizer, _ = load_model(tiny_lm("llama"))
    model.bfloat16().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    ours = load_model(str(tmp_path), AgentOptions(dtype=dtype)).model
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype.replace("auto", "float32"))
    ids = torch.arange(900)[None] % 300
    assert torch.equal(ours(ids).logits, stock(ids).logits)


def test_likelihoods_are_those_of_whole_actions(tiny_lm):
    model, tokenizer, _ = load_model(tiny_lm("llama"))
    actions, prompts = CompactFormat(tokenizer).calls(UPDOWN, View(12)), {0: [3, 4, 5], 1: [3, 9, 8, 7, 6]}
    scores = action_log_likelihoods(Decoder(model), prompts, dict.fromkeys(prompts, actions))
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
    compact, played = WordFormat(tokenizer, 3, 128), []
    for fast, batch_size in [(True, 128), (True, 7), (False, 128)]:
        policy = ConstrainedPolicy(model, compact)
        if not fast:
            policy.backbone = Backbone(model)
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
        == WordFormat(small, 3, 128).render(game).ids
    )
    game = rollout(load_agent("dfs"), episodes(2, 1))[0]
    other = load_model(tiny_lm("gpt2")).tokenizer
    assert (
        other.apply_chat_template(chat_messages(game), chat_template=COMPACT_TEMPLATE)["input_ids"]
        == CompactFormat(other).render(game).ids
    )


def test_unknown_names_become_distinct_known_ones():
    task = task_from_record(
        {
            "tree": {"name": "hall", "children": [{"name": name} for name in ("n0", "up()", "n999")]},
            "goal": "n999",
        }
    )
    compact = WordFormat(random_agent()[1], 3, 128)
    assert Aliases(task.names, compact.pool) == {"hall": "n1", "up()": "n2", "n999": "n103"}
    assert compact.tokenizer.decode(compact.render(Episode(task)).ids) == "<bos> open n1"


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


def zeroed(_, __, output):
    if isinstance(output, torch.Tensor):
        return output * 0
    (output.logits if hasattr(output, "logits") else output[0]).zero_()


def test_zeroing_an_mlp_by_a_hook_equals_zeroing_its_weights():
    hooked, edited = load_agent("bundled"), load_agent("bundled")
    for weight in edited.model.transformer.h[1].mlp.c_proj.parameters():
        weight.zero_()
    with hooked.model.transformer.h[1].mlp.register_forward_hook(zeroed):
        games = [rollout(agent, episodes(3, 20)) for agent in (hooked, edited)]
    assert [game.steps for game in games[0]] == [game.steps for game in games[1]]
    assert sum(game.reward for game in games[0]) < 6
    assert all(game.reward for game in rollout(hooked, episodes(2, 20)))


@pytest.mark.parametrize("model", ["bundled", "constrained", "likelihood", "generate"])
def test_a_hook_on_any_module_that_the_model_calls_is_called_in_games(tiny_lm, model):
    options = {"max_new_tokens": 2} if model == "generate" else {}
    agent = load_agent(model) if model == "bundled" else load_agent(tiny_lm("gpt2"), mode=model, **options)

    def fires(module, run):
        calls = []
        with module.register_forward_hook(lambda *_: calls.append(1)):
            run()
        return bool(calls)

    def play():
        agent.begin(episodes(1, 2))([0, 1])

    modules = dict(agent.model.named_modules())
    called = [
        name for name, each in modules.items() if fires(each, lambda: agent.model(torch.tensor([[1, 2]])))
    ]
    assert {"", "lm_head"} <= set(called)
    assert [name for name in called if not fires(modules[name], play)] == []


@pytest.mark.parametrize("name", ["", "lm_head", "transformer", "transformer.h.1"])
def test_a_hook_that_is_added_in_the_middle_of_a_game_acts_from_then_on(name):
    agent, games = load_agent("bundled"), episodes(3, 60)
    playing = turns(agent.begin(games), games)
    for _ in range(3):
        next(playing)
    with agent.model.get_submodule(name).register_forward_hook(zeroed):
        list(playing)
    assert sum(game.reward for game in games) < 20


def test_a_replaced_part_acts_too():
    agent = load_agent("bundled")
    agent.model.transformer.h[1].mlp = torch.nn.Threshold(1e9, 0)
    assert sum(game.reward for game in rollout(agent, episodes(3, 50))) < 15
