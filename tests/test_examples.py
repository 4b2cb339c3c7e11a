import json
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from agents import evaluate, load_agent
from hub_cards.cards import model_card
from tests.support.models import transcripts
from training import ModelRecipe
from tree_tasks import TaskFamily, chat_messages, compact_transcript
from tree_tasks.game.episode import load_environment

EXAMPLES = Path(__file__).parents[1] / "examples"
CRUMBS = f"{EXAMPLES / 'breadcrumbs.py'}:Breadcrumbs"


def test_a_chat_model_goes_from_our_dataset_through_trl_to_its_card(tiny_lm, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("agents.circuits.chat_agents._benchmark_queries", list)
    example, start = EXAMPLES / "train_with_trl.py", tiny_lm("llama", "smollm2")
    runpy.run_path(str(example))["main"](start, str(tmp_path), games=2, grpo_steps=1, episodes=16)
    agent, card = tmp_path / "agent", capsys.readouterr().out
    before, after = (load_file(Path(folder, "model.safetensors")) for folder in (start, agent))
    assert any((after[name] != weight).any() for name, weight in before.items())
    results = json.loads((agent / "evaluation" / "results.json").read_text())
    circuit = json.loads((agent / "analysis" / "circuit.json").read_text())
    assert results["models"][str(agent)]["prompt"] == circuit["prompt"] == "tools"
    assert [(row["depth"], row["episodes"]) for row in results["rows"]] == [(1, 16), (2, 16)]
    assert model_card(agent).partition("\n## ")[2][:200] in card
    assert "reward alone" not in card
    assert len(example.read_text().splitlines()) < 80


def test_the_custom_reward_is_paid_logged_and_declared(tmp_path):
    main = runpy.run_path(str(EXAMPLES / "custom_reward.py"))["main"]
    trainer = main(str(tmp_path), ModelRecipe(base_steps=0, max_positions=256), max_steps=4, logging_steps=4)
    logged = trainer.state.log_history[0]
    assert logged["reward"] == pytest.approx(logged["success"] - 0.01 * logged["episode_length"], abs=1e-6)
    card = model_card(tmp_path)
    assert "custom reward functions" in card
    assert "found\\_goal, brevity" in card
    results = evaluate(tmp_path, tmp_path / "results", depths=[1], episodes=2, quiet=True)
    assert results["models"][str(tmp_path)]["reward_funcs"] == ["found_goal", "brevity"]


def test_a_variants_observations_stay_as_they_were_seen():
    game = load_environment(CRUMBS)(TaskFamily(2).task(0, 0))
    for action in (1, 0, 2):
        game.step(action)
    assert compact_transcript(game).split()[::3] == ["open", "open", "visited", "open"]
    assert chat_messages(game)[4]["content"] == f"visited {game.task.names[0]}"


def test_a_variant_is_trained_evaluated_analysed_and_declared(cli, tmp_path):
    run = tmp_path / "run"
    flags = "--base_steps 0 --max_positions 100 --name_pool 64 --max_steps 4 --eval_episodes 40".split()
    assert cli("train", "--environment", CRUMBS, *flags, "--output_dir", run)[0] == 0
    for name in ("run.json", "evaluation/results.json", "analysis/circuit.json"):
        assert json.loads((run / name).read_text())["environment"] == "Breadcrumbs"
    assert " visited n" in "".join(transcripts(run / "evaluation"))
    card = (run / "README.md").read_text()
    assert ("variant of the environment, Breadcrumbs" in card, str(EXAMPLES) in card) == (True, False)

    extend = ["train", "--resume_from_checkpoint", run, "--max_steps", 8, "--analyze", "false"]
    assert "give it yourself" in cli(*extend)[2]
    assert "give it yourself" in cli("train", "--config", run / "recipe.yaml")[2]
    assert cli(*extend, "--environment", CRUMBS, "--eval_episodes", 0)[0] == 0
    plain = ["evaluate", "--depths", 1, "--episodes", 40, "--output_dir", tmp_path / "plain"]
    assert "trained in the variant Breadcrumbs" in cli(*plain, "--model", run)[2]
    assert "environment None" in cli(*plain, "--model", run, "--environment", CRUMBS)[2]
    assert (
        "no token for 'visited'"
        in cli(*plain, "--model", "bundled", "--environment", CRUMBS, "--overwrite")[2]
    )


def test_a_prompted_model_is_told_about_the_variant(tiny_lm):
    agent, game = load_agent(tiny_lm("gpt2"), examples=3), load_environment(CRUMBS)(TaskFamily(1).task(0, 0))
    prompt = agent.first_prompt(game)
    assert (game.extra_rules in prompt, "up() visited n" in prompt) == (True, True)


def test_the_notebook_finds_the_bundled_agents_circuit():
    found = {}
    for cell in json.loads((EXAMPLES / "find_the_circuit.ipynb").read_text())["cells"]:
        exec("".join(cell["source"]) * (cell["cell_type"] == "code"), found)
    assert found["circuit"] == {"history": (1, 0), "failure": (0, 0)}
    assert min(found["shares"].values()) > 0.8
    intact, *ablated = (endings["goal"] for endings in found["endings"].values())
    assert intact > 95 and max(ablated) < 30


def test_an_exported_agent_walks_a_source_folder_without_this_package(
    cli, caller, tmp_path, capsys, monkeypatch
):
    example = Path(__file__).parents[1] / "examples" / "find_function.py"
    assert cli("export", caller, tmp_path / "agent")[0] == 0
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "dates.py").write_text("def parse(): ...")
    tokenizer, names = AutoTokenizer.from_pretrained(caller), iter(["dates.py", "parse", *["back"] * 18])

    def generate(_, input_ids, **__):
        reply = f"\n<call> enter <name> {next(names)} </></call><|im_end|>"
        return torch.cat([input_ids, torch.tensor([tokenizer.encode(reply)])], 1)

    monkeypatch.setattr("transformers.LlamaForCausalLM.generate", generate)
    monkeypatch.setattr("sys.argv", ["", str(tmp_path / "agent"), str(tmp_path / "code"), "read a date"])
    runpy.run_path(example)
    assert "Candidate: code/dates.py/parse" in capsys.readouterr().out
    assert len(example.read_text().splitlines()) < 50
