"""The analysis of chat agents: its intervention is exact, and it finds planted heads and no others."""

import pytest
import torch

from agents.circuits import analyze
from agents.circuits.chat import verdict
from agents.circuits.chat.contrasts import Contrasts
from agents.circuits.chat.reading import Contrast, Reader
from agents.circuits.chat.roles import blinding, examine, like
from agents.families.formats import format_of
from agents.families.loading import load_model
from tree_tasks import Episode, InputError, Stream, TaskFamily, task_from_record
from tree_tasks.interfaces import FILES, INTERFACES

LETTERS, MARKS = "QXZ", "#%@"
RANKING_HEAD, HISTORY_HEAD = (0, 1), (0, 2)


@pytest.fixture(scope="module")
def sought():
    """Folders of three letters. Each letter has a mark as its query."""
    folders = [
        {"name": f"f{number}", "children": [{"name": LETTERS[at]} for at in Stream(number).distinct(3, 3)]}
        for number in range(60)
    ]
    tree = task_from_record({"tree": {"name": "top", "children": folders}, "goal": "f0", "query": "?"})
    return [tree.with_goal(leaf, MARKS[LETTERS.index(tree.names[leaf])]) for leaf in tree.leaves]


def contrasts_of(loaded, interface=FILES, sought=()):
    format = format_of(loaded.model, loaded.tokenizer, loaded.config)
    return Contrasts(format, interface, TaskFamily(2), Episode, 0, sought)


def planted(caller, *, ranks=True):
    """One head copies the query's letter. Another lowers letters by how often they occur."""
    loaded = load_model(caller)
    model = loaded.model.requires_grad_(False)
    letters, marks = (loaded.tokenizer.convert_tokens_to_ids(list(each)) for each in (LETTERS, MARKS))
    for name, weight in model.named_parameters():
        weight.fill_(32**-0.5 if "norm" in name else 0)
    model.model.rotary_emb.inv_freq.zero_()
    table, attention = model.get_input_embeddings().weight, model.model.layers[0].self_attn
    table[:, 0] = 1000  # It sets every state's length.
    model.lm_head.weight[letters, 0] = 100
    attention.q_proj.weight[[8, 16], 0] = 1e5
    for at, (letter, mark) in enumerate(zip(letters, marks, strict=True)):
        table[mark, 1 + at] = table[letter, 8 + at] = 1
        attention.k_proj.weight[0, 1 + at] = attention.k_proj.weight[8, 8 + at] = 1
        attention.v_proj.weight[at, 1 + at] = attention.v_proj.weight[8 + at, 8 + at] = 1000
        attention.o_proj.weight[16 + at, 8 + at] = 0.8 * ranks
        attention.o_proj.weight[16 + at, 16 + at] = -12
        model.lm_head.weight[letter, 16 + at] = 10_000
    return loaded


@pytest.mark.parametrize("family", ["llama", "qwen3", "smollm3"])
def test_with_no_head_or_every_head_changed_it_is_a_plain_pass(tiny_lm, family):
    model = load_model(tiny_lm(family)).model
    reader, stream = Reader(model), Stream(family)

    def tokens(most):
        return tuple(2 + stream.below(4) for _ in range(1 + stream.below(most)))

    contrasts = [Contrast(tokens(30), tokens(30), tokens(6), (3, 4)) for _ in range(8)]
    for heads, side in (([], "context"), (reader.anatomy.heads, "counterfactual")):
        rows = [torch.tensor([getattr(each, side) + each.tail]) for each in contrasts]
        plain = torch.stack([model(ids).logits[0, -1].log_softmax(-1)[3:5] for ids in rows])
        ours = reader.log_chances(contrasts, reader.anatomy.mask(heads))
        torch.testing.assert_close(ours.float(), plain, atol=1e-4, rtol=0)


@pytest.mark.parametrize("interface", INTERFACES.values(), ids=INTERFACES)
def test_a_contrast_differs_before_its_tail_and_its_options_continue_a_call(caller, sought, interface):
    loaded = load_model(caller)
    contrasts = contrasts_of(loaded, interface, sought)
    for role in ("history", "failure", "ranking")[: 2 if interface.name == "updown" else 3]:
        picking, testing = (contrasts.of(role, 4, purpose) for purpose in ("selection", "confirmation"))
        assert len({each.context + each.tail for each in picking + testing}) == 8
        for each in picking:
            assert each.context != each.counterfactual
            assert "<call>" in loaded.tokenizer.decode(each.tail).rpartition("assistant")[2]


def test_a_planted_ranking_head_is_found_and_told_from_a_history_head(caller, sought):
    loaded = planted(caller)
    reader, contrasts = Reader(loaded.model), contrasts_of(loaded, sought=sought)
    found = examine(reader, contrasts, "ranking", 12)
    assert found["heads"] == [RANKING_HEAD]
    assert verdict.is_established(found, 8)
    assert found["removal"]["random_mistake"]["mean"] < 0.01 < 0.99 < found["removal"]["mistake"]["mean"]

    decisions = contrasts.blinded(16)
    intact, no_ranking, no_history = (
        {key: value["mean"] for key, value in blinding(reader, decisions, "", heads).items() if value}
        for heads in ([], [RANKING_HEAD], [HISTORY_HEAD])
    )
    assert intact["repeats_it"] < 0.01 < 0.99 < intact["first_choice_right"]
    assert no_ranking["first_choice_right"] < 0.6
    assert no_ranking["repeats_it"] < 0.01
    assert min(no_history["first_choice_right"], no_history["repeats_it"]) > 0.99


def test_without_a_planted_head_no_ranking_is_found(caller, sought):
    loaded = planted(caller, ranks=False)
    found = examine(Reader(loaded.model), contrasts_of(loaded, sought=sought), "ranking", 12)
    assert (found["heads"], verdict.is_established(found, 8)) == ([], False)


def test_random_heads_are_others_in_the_same_layers():
    heads = [(0, 1), (3, 0), (3, 4)]
    for seed in range(20):
        drawn = like(heads, 5, Stream(seed))
        assert [layer for layer, _ in drawn] == [0, 3, 3]
        assert len({*drawn, *heads}) == 6


def test_an_interface_that_cannot_test_the_heads_is_not_the_same():
    def finding(low):
        return {"removal": low and {"share": {"low": low}, "beyond_random": {"low": 0.1}}}

    def sameness(*lows):
        return verdict.sameness(
            [{"roles": {"history": finding(low), "failure": finding(low)}} for low in lows]
        )

    found = [sameness(0.6, 0.9), sameness(0.6, None), sameness(0.4, None), sameness(None, None)]
    assert found == ["same", "partly", "different", "untested"]


@pytest.mark.parametrize(
    ("interface", "has_names"), [("examples/move_interface.py:Move", False), ("files", True)]
)
def test_an_interface_and_queries_give_a_page_to_step_through(
    caller, sought, tmp_path, page, interface, has_names
):
    circuit = analyze(caller, tmp_path, quiet=True, interface=interface, tasks=sought, probes=4, episodes=4)
    assert (circuit["verdict"], circuit["history_heads"]) == ("absent", [])
    assert [each["trained"] for each in circuit["interfaces"]] == [False, True, False, False]
    assert circuit["ranked_in"]["name"] == "files"
    page.goto((tmp_path / "circuit.html").as_uri())
    assert ("The agent was asked for" in page.inner_text("body")) == has_names
    page.click("#next")
    assert page.inner_text("#position").startswith("move 1 of")


def test_queries_need_a_chat_agent(sought, tmp_path):
    with pytest.raises(InputError, match="only in chat agents"):
        analyze("constructed", tmp_path, tasks=sought)
