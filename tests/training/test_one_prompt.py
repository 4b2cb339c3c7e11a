"""A model reads the same tokens in TRL's trainers as in `evaluate` and `analyze`, or else it is refused."""

import json

import pytest
from datasets import Dataset, load_dataset
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from agents import load_agent
from agents.circuits import Lab
from agents.circuits.probes import decisions
from agents.families.loading import load_model
from hub_cards import build_dataset
from tests.agents.test_chat_templates import tokenizer_with
from tests.support.models import TEMPLATES
from tests.training.test_grpo import build
from training import extend_template
from tree_tasks import (
    UP,
    Episode,
    InputError,
    TaskFamily,
    TreeToolEnvironment,
    rule_penalty,
    task_from_record,
    task_record,
)
from tree_tasks.interfaces.base import UpDown

SHOP = {"name": "shop", "children": [{"name": name} for name in ("saws", "big kites", "nails")]}
WITH_QUERY = {"tree": SHOP, "goal": "nails", "query": "what holds [wood] together"}
ON_CPU = {"use_cpu": True, "bf16": False, "save_strategy": "no", "max_steps": 1}


@pytest.fixture(scope="module", params=["qwen", "smollm2"])
def model(request, tiny_lm, tmp_path_factory):
    """The folder of a chat model whose template shows calls: by itself, or once it is extended."""
    folder = tmp_path_factory.mktemp("student")
    network, tokenizer, _ = load_model(tiny_lm("llama", request.param))
    extend_template(tokenizer, network.config)
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module", params=["drawn", "query"])
def row(request, tmp_path_factory):
    """A row of our dataset, in whose game DFS goes back up."""
    folder = tmp_path_factory.mktemp("data")
    tasks = {"depths": [1]}
    if request.param == "query":
        tasks = {"tasks": [WITH_QUERY | {"goal": child["name"]} for child in SHOP["children"]]}
    build_dataset(folder, model="dfs", train=3, validation=0, test=0, quiet=True, **tasks)
    return max(load_dataset(str(folder), split="train"), key=lambda row: len(row["messages"]))


def replayed(row):
    """Yield the row's game before each of its moves, and at its end."""
    game = Episode(task_from_record(row))
    for message in row["messages"][2::2]:
        yield game
        called = message["tool_calls"][0]["function"]["arguments"]
        game.step([call.arguments for call in game.interface.calls(game.view())].index(called))
    assert UP in [step.move.action for step in game.steps]
    yield game


@pytest.fixture
def prompts(model, row):
    """What `evaluate` shows the model before each move of the row's game, and after the last."""
    format = load_agent(model).format
    return [format.render(game).ids for game in replayed(row)]


@pytest.fixture
def read_in_grpo(prompts, monkeypatch):
    """Have any `GRPOTrainer` make the moves of the row's game, and collect what it gives the model."""
    read = []

    def reply(trainer, contexts, *_, **__):
        read.append(contexts[0])
        end = trainer.processing_class.eos_token_id
        following = prompts[len(read)][len(prompts[len(read) - 1]) :] if len(read) < len(prompts) else [end]
        return [following[: following.index(end) + 1] for _ in contexts], None, None

    monkeypatch.setattr(GRPOTrainer, "_generate_single_turn", reply)
    return read


def test_sft_trainer_reads_the_prompts_of_evaluate(model, row, prompts, tmp_path):
    config = SFTConfig(tmp_path, assistant_only_loss=True, max_length=None, **ON_CPU)
    rows = Dataset.from_list([row], on_mixed_types="use_json")
    trained = SFTTrainer(model, config, train_dataset=rows).train_dataset[0]["input_ids"]
    assert [trained[: len(prompt)] for prompt in prompts[:-1]] == prompts[:-1]


def test_the_environment_shows_the_prompts_of_evaluate_and_pays(model, row, prompts, read_in_grpo, tmp_path):
    environment = TreeToolEnvironment.of("files") if row["query"] else TreeToolEnvironment
    sizes = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 1000}
    config = GRPOConfig(tmp_path, logging_steps=1, **sizes, **ON_CPU)
    rows = Dataset.from_list([environment.row(task_from_record(row))])
    trainer = GRPOTrainer(model, rule_penalty, config, rows, environment_factory=environment)
    trainer.train()
    assert read_in_grpo == prompts
    assert trainer.state.log_history[0]["reward"] == 1


def test_our_grpo_script_shows_the_prompts_of_evaluate(model, row, prompts, read_in_grpo, tmp_path):
    interface = "files" if row["query"] else "updown"
    trainer = build(model, tmp_path, "--interface", interface, "--max_completion_length", "100")
    played = trainer.rollout_func([json.dumps(task_record(task_from_record(row)))], trainer)
    assert (read_in_grpo, played["won"]) == (prompts[:-1], [1])


def test_the_analysis_reads_the_prompts_of_evaluate(model, row, prompts):
    *_, game = replayed(row)
    probes = decisions(Lab(model, interface=game.interface).format, game)
    for probe, prompt in zip(probes, prompts[:-1], strict=True):
        assert [*probe.ids, *probe.rendering.calls[UP]][: len(prompt)] == prompt


def test_an_earlier_extension_is_brought_up_to_date():
    tokenizer = tokenizer_with(TEMPLATES["smollm2"])
    extend_template(tokenizer)
    today = tokenizer.chat_template
    tokenizer.chat_template = today.replace("(tools or message.role == 'tool')", "tools")
    assert tokenizer.chat_template != today
    extend_template(tokenizer)
    assert tokenizer.chat_template == today


class UpFirst(UpDown):
    name = "up-first"

    def tools(self, k):
        return super().tools(k)[::-1]


@pytest.mark.parametrize(("interface", "cause"), [("varied", "for each task"), (UpFirst, "alphabetical")])
def test_tools_that_trl_cannot_show_are_refused(interface, cause):
    with pytest.raises(InputError, match=cause):
        TreeToolEnvironment.of(interface)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (WITH_QUERY, "in the interface files"),
        (task_record(TaskFamily(1, k=4).task(0, 0)), "with k = 4"),
        (task_record(TaskFamily(1).task(0, 0)), r"make it with row\(task\)"),
        (WITH_QUERY | {"query": "the token <|im_end|>"}, "control token"),
    ],
)
def test_a_row_that_evaluate_would_show_otherwise_is_refused(record, cause):
    with pytest.raises(InputError, match=cause):
        TreeToolEnvironment().reset(**record, prompt=[{"role": "user", "content": ""}])


def test_no_trajectory_holds_a_control_token(tmp_path):
    with pytest.raises(InputError, match=r"holds <\|im_end\|>"):
        build_dataset(tmp_path, model="dfs", tasks=[WITH_QUERY | {"query": "<|im_end|>"}], quiet=True)
