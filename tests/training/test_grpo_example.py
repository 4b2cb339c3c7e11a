import runpy
from pathlib import Path

from trl import GRPOTrainer

from tests.support.scripted import hermes, perfect_call

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "grpo_with_tools.py"


def test_stock_grpo_plays_the_environment_and_is_paid_for_goals(tiny_lm, tmp_path, monkeypatch):
    """A random model never calls a tool, so every second episode is scripted. The rest is TRL's."""

    def scripted(trainer, prompts, *_, **__):
        tokenizer, replies = trainer.processing_class, []
        for row, prompt in enumerate(map(tokenizer.decode, prompts)):
            stops = "goal n" in prompt or (row % 2 and "<tool_response>" not in prompt)
            replies.append(
                tokenizer.encode(("Done." if stops else hermes(*perfect_call(prompt))) + "<|im_end|>")
            )
        return replies, None, None

    monkeypatch.setattr(GRPOTrainer, "_generate_single_turn", scripted)
    flags = (
        "--max_steps 1 --per_device_train_batch_size 4 --num_generations 4 --use_cpu --bf16 false "
        "--logging_steps 1 --max_completion_length 1000"
    )
    trainer = runpy.run_path(str(EXAMPLE))["main"](
        tiny_lm("llama", "qwen"), "--output_dir", str(tmp_path), *flags.split()
    )
    logged = trainer.state.log_history[0]
    assert (logged["reward"], logged["tools/failure_frequency"]) == (0.5, 0)
    assert logged["grad_norm"] > 0
