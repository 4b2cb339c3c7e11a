"""Stock `GRPOTrainer` on our episodes, with transformers and with a stand-in for vLLM."""

from pathlib import Path

import pytest
import torch
import yaml
from accelerate.commands.config.config_args import load_config_from_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, ModelConfig

from agents import evaluate
from agents.families.loading import load_model
from hub_cards.cards import model_card
from training import grpo
from training.rl.grpo_rollouts import chat_rollouts
from tree_tasks import InputError
from tree_tasks.errors import InputWarning

LAUNCH = Path(grpo.__file__).with_name("launch")


class StandInForVLLM:
    """Has the methods of TRL's `VLLMGeneration` that a trainer calls, and generates with its model."""

    def __init__(self, model, max_completion_length, **_):
        self.model, self.longest, self.syncs, self.prompts = model, max_completion_length, 0, []

    def sync_weights(self):
        self.syncs += 1

    def sleep(self):
        pass

    def generate(self, prompts, images, num_generations, profiler=None):
        assert num_generations == 1
        self.prompts.append(prompts)
        replies, log_probs = [], []
        for prompt in prompts:
            options = {"max_new_tokens": self.longest, "output_logits": True, "return_dict_in_generate": True}
            out = self.model.generate(torch.tensor([prompt]), use_cache=True, **options)
            replies.append(out.sequences[0, len(prompt) :].tolist())
            scores = torch.cat(out.logits).log_softmax(-1)
            log_probs.append([[float(scores[at, token])] for at, token in enumerate(replies[-1])])
        return prompts, replies, log_probs, None, None


def build(caller, folder, *more):
    flags = (
        f"--model_name_or_path {caller} --output_dir {folder} --max_steps 2 --task_count 8 --use_cpu "
        "--bf16 false --per_device_train_batch_size 8 --num_generations 4 --max_completion_length 20 "
        "--learning_rate 1e-3 --logging_steps 1 --save_strategy no --disable_tqdm true"
    )
    return grpo.build_trainer([*flags.split(), *more])


def test_only_replies_are_marked_for_the_loss_and_the_agent_plays(caller, tmp_path):
    trainer = build(caller, tmp_path)
    played = chat_rollouts(list(trainer.train_dataset["prompt"]), trainer)
    for ids, mask, game in zip(played["completion_ids"], played["env_mask"], played["episode"], strict=True):
        sampled = trainer.processing_class.decode(
            [token for token, own in zip(ids, mask, strict=True) if own]
        )
        assert sampled.replace("<|im_end|>", "") == "".join(step.move.reply for step in game.steps)
    assert any(0 in mask for mask in played["env_mask"])
    before = trainer.model.lm_head.weight.clone()
    trainer.train()
    assert (trainer.model.lm_head.weight != before).any()
    trainer.save_model()
    results = evaluate(tmp_path, tmp_path / "played", depths=[1], episodes=4, quiet=True)
    assert results["models"][str(tmp_path)]["prompt"] == "chat"


def test_each_turn_goes_through_the_vllm_back_end(caller, tmp_path, monkeypatch):
    monkeypatch.setattr("trl.trainer.grpo_trainer.VLLMGeneration", StandInForVLLM)
    trainer = build(caller, tmp_path, "--use_vllm")
    trainer.train()
    engine, logged = trainer.vllm_generation, trainer.state.log_history[0]
    assert (engine.syncs, len(engine.prompts) > 2) == (2, True)
    assert logged["sampling/sampling_logp_difference/max"] < 0.05  # TRL rounds its own.


def test_the_shipped_recipe_and_launch_file_are_read():
    recipe = yaml.safe_load((LAUNCH / "grpo.yaml").read_text())
    known = [
        name for group in (grpo.StageOptions, GRPOConfig, ModelConfig) for name in group.__dataclass_fields__
    ]
    assert set(recipe) <= set(known)
    assert recipe["vllm_max_model_length"] <= 8192
    assert load_config_from_file(str(LAUNCH / "fsdp.yaml")).distributed_type == "FSDP"


BRIEF = "--max_steps 1 --per_device_train_batch_size 2 --num_generations 2 --max_completion_length 4".split()


@pytest.mark.parametrize(
    "adapter", [[], ["--use_peft", "--lora_target_modules", "all-linear"]], ids=["whole", "lora"]
)
def test_the_kl_starts_at_zero_and_the_agent_is_saved_as_trained(tiny_lm, tmp_path, adapter):
    flags = [
        *BRIEF,
        *adapter,
        "--beta",
        "0.1",
        "--entropy_coef",
        "1",
        "--chat_template_kwargs",
        '{"enable_thinking": false}',
    ]
    trainer = build(tiny_lm("llama", "qwen"), tmp_path, *flags)  # The model has dropout.
    trainer.train()
    trainer.save_model()
    assert trainer.state.log_history[0]["kl"] == pytest.approx(0, abs=1e-7)
    ids, saved = torch.tensor([[0, 50, 7, 300]]), AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(
        saved(ids).logits, trainer.model.eval()(input_ids=ids).logits, atol=1e-4, rtol=0
    )
    assert not torch.allclose(
        saved(ids).logits, load_model(tiny_lm("llama", "qwen")).model(ids).logits, atol=1e-3
    )
    (prompt,) = chat_rollouts(trainer.train_dataset["prompt"][:1], trainer)["prompt_ids"]
    assert AutoTokenizer.from_pretrained(tmp_path).decode(prompt).endswith("<think>\n\n</think>\n\n")
    results = evaluate(tmp_path, tmp_path / "played", depths=[1], episodes=1, quiet=True)
    assert results["models"][str(tmp_path)]["first_prompt"].endswith("</think>\n\n")
    build(tmp_path, tmp_path / "next", *BRIEF, "--stage", "2").save_model()
    assert model_card(tmp_path / "next").count("GRPO then trained it on trees of depth") == 2


def test_the_reference_is_loaded_as_the_policy_is(tiny_lm, tmp_path, hub):
    from huggingface_hub import HfApi

    api, commits = HfApi(), []
    api.create_repo("tester/chat", repo_type="model")
    for kind in ("llama", "qwen2"):
        commits.append(api.upload_folder(repo_id="tester/chat", folder_path=tiny_lm(kind, "drops_calls")).oid)
    flags = [
        "--beta",
        "0.1",
        "--model_revision",
        commits[0],
        "--attn_implementation",
        "eager",
        "--dtype",
        "bfloat16",
    ]
    reference = build("tester/chat", tmp_path, *BRIEF, *flags).ref_model
    assert (reference.config.model_type, reference.config._attn_implementation) == ("llama", "eager")
    assert (reference.dtype, reference.use_kernels) == (torch.bfloat16, False)


def test_dropout_is_said_to_have_no_effect():
    with pytest.warns(InputWarning, match="lora_dropout has no effect"):
        grpo.check_flags("--model_name_or_path any --use_cpu --bf16 false --lora_dropout 0.2".split())


@pytest.mark.parametrize(
    "flags", ["--load_in_4bit", '--model_init_kwargs {"a":1}', "--task_count 10000000000", "--eval_on_start"]
)
def test_a_flag_that_cannot_work_is_refused(flags):
    with pytest.raises(InputError, match=flags.split()[0][2:]):
        grpo.check_flags(f"--model_name_or_path any --use_cpu --bf16 false {flags}".split())


def test_a_stage_with_queries_is_played_in_files(tiny_lm, tmp_path):
    trainer = build(tiny_lm("llama", "qwen"), tmp_path, *BRIEF, "--stage", "2find", "--task_count", "1")
    played = trainer.rollout_func(trainer.train_dataset["prompt"][:1], trainer)
    (game,), (prompt,) = played["episode"], played["prompt_ids"]
    assert game.interface.name == trainer.model.config.tree_tasks["interface"] == "files"
    assert 'Find: "' in trainer.processing_class.decode(prompt)
