"""The analysis of chat agents: its intervention is exact, and it finds planted heads and no others."""

import pytest
import torch

from agents.circuits import analyze
from agents.circuits.chat_agents import ChatAnalysis, ChatLab, blinding, layer_matched_random_heads
from agents.circuits.heads import Anatomy
from agents.circuits.schema import SWAPPING
from agents.circuits.swapping import ContextCache, Contrast, SwappedPairs
from agents.circuits.verdict import sameness, shortfall
from agents.families.loading import load_model
from tree_tasks import InputError, Stream, task_from_record
from tree_tasks.interfaces import INTERFACES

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
    model = load_model(tiny_lm(family)).model.requires_grad_(False)
    anatomy, stream = Anatomy(model), Stream(family)

    def tokens(most):
        return tuple(2 + stream.below(4) for _ in range(1 + stream.below(most)))

    contrasts = [Contrast(tokens(30), tokens(30), tokens(6), (3, 4)) for _ in range(8)]
    for heads, side in (([], "context"), (anatomy.heads, "counterfactual")):
        rows = [torch.tensor([getattr(each, side) + each.tail]) for each in contrasts]
        plain = torch.stack([model(ids).logits[0, -1].log_softmax(-1)[3:5] for ids in rows])
        ours = SwappedPairs(anatomy, contrasts).log_probs(heads)
        torch.testing.assert_close(ours.float(), plain, atol=1e-4, rtol=0)

    context, _, tail, _ = contrasts[0]
    with anatomy.using_attention("eager"):
        plain = torch.cat(model(torch.tensor([context + tail]), output_attentions=True).attentions)
    peaks = ContextCache(anatomy).peak_attention(context, tail)
    torch.testing.assert_close(peaks, plain[:, :, len(context) :].amax(2), atol=1e-4, rtol=0)


@pytest.mark.parametrize("interface", INTERFACES.values(), ids=INTERFACES)
def test_a_contrast_differs_before_its_tail_and_its_options_continue_a_call(caller, sought, interface):
    loaded = load_model(caller)
    lab = ChatLab(loaded, sought, interface=interface)
    for role in ("history", "failure", "ranking")[: 2 if interface.name == "updown" else 3]:
        picking, testing = (
            lab.pairs(role, 4, purpose).contrasts for purpose in ("selection", "confirmation")
        )
        assert len({each.context + each.tail for each in picking + testing}) == 8
        for each in picking:
            assert each.context != each.counterfactual
            assert "<call>" in loaded.tokenizer.decode(each.tail).rpartition("assistant")[2]


def test_a_planted_ranking_head_is_found_and_told_from_a_history_head(caller, sought):
    lab = ChatLab(planted(caller), sought, interface="files")
    found = ChatAnalysis(lab, 12, 4).examine(lab, "ranking")
    assert found["heads"] == [RANKING_HEAD]
    assert shortfall(found, SWAPPING, 8) is None
    assert found["removal"]["random_mistake"]["mean"] < 0.01 < 0.99 < found["removal"]["mistake"]["mean"]

    decisions = lab.blinded_pairs(16)
    intact, no_ranking, no_history = (
        {key: value["mean"] for key, value in blinding(decisions, heads).items()}
        for heads in ([], [RANKING_HEAD], [HISTORY_HEAD])
    )
    assert intact["repeats_it"] < 0.01 < 0.99 < intact["first_choice_right"]
    assert no_ranking["first_choice_right"] < 0.6
    assert no_ranking["repeats_it"] < 0.01
    assert min(no_history["first_choice_right"], no_history["repeats_it"]) > 0.99


def test_without_a_planted_head_no_ranking_is_found(caller, sought):
    lab = ChatLab(planted(caller, ranks=False), sought, interface="files")
    found = ChatAnalysis(lab, 12, 4).examine(lab, "ranking")
    assert found["heads"] == []
    assert "below 1 nat" in shortfall(found, SWAPPING, 8)


def test_random_heads_are_others_in_the_same_layers():
    heads = [(0, 1), (3, 0), (3, 4)]
    for seed in range(20):
        drawn = layer_matched_random_heads(heads, 5, Stream(seed))
        assert [layer for layer, _ in drawn] == [0, 3, 3]
        assert len({*drawn, *heads}) == 6


def test_an_interface_that_cannot_test_the_heads_is_not_the_same():
    def finding(low):
        removal = low and {"share": {"low": low}, "beyond_random": {"low": 0.1}}
        return {"gap": {"low": 2 if low else 0}, "heads": [], "removal": removal}

    def judged(*lows):
        return sameness([{"roles": {"history": finding(low), "failure": finding(low)}} for low in lows])

    found = [judged(0.6, 0.9), judged(0.6, None), judged(0.4, None), judged(None, None)]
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
