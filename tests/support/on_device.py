"""Tiny runs on the simulated device: `python -m tests.support.on_device FOLDER CHAT_MODEL`.

It prints what it saw as JSON. `held` is the most bytes of parameters
that were on the device in each phase of the chat run.
"""

import gc
import json
import sys

from tests.support import simulated_device

folder, chat_model = sys.argv[1:]
simulated_device.install()

import torch  # noqa: E402
from transformers import PreTrainedModel, modeling_utils  # noqa: E402

from agents.policies.action_trie import sample  # noqa: E402
from training.chat_warmup import sampler  # noqa: E402
from training.rl.trainer import PPOTrainer  # noqa: E402
from tree_tasks.cli import main  # noqa: E402

gc.freeze()
gc.freeze = gc.unfreeze = lambda: None  # Training would hide its tensors from the count below.
sampler.SYNTAX_GROUPS = [(1, 1)]
seen = {"held": {}, "kernelized": 0}


def note_memory(owner, method, phase):
    original = getattr(owner, method)

    def noting(*args, **kwargs):
        tensors = (each for each in gc.get_objects() if isinstance(each, simulated_device.DeviceTensor))
        held = sum(
            {
                each.data_ptr(): each.nbytes for each in tensors if isinstance(each, torch.nn.Parameter)
            }.values()
        )
        seen["held"][phase] = max(seen["held"].get(phase, 0), held)
        return original(*args, **kwargs)

    setattr(owner, method, noting)


def run(name, command):
    before = simulated_device.counts["operations"]
    status = main([*command.split(), "--output_dir", f"{folder}/{name}"])
    seen[name] = [status, simulated_device.counts["operations"] > before]


modeling_utils.kernelize = lambda *_, **__: seen.update(kernelized=seen["kernelized"] + 1)
quick = (
    "--depths 1 --max_steps 1 --steps_per_generation 1 --per_device_train_batch_size 2 --eval_episodes 1 "
    "--eval_depths 1"
)
run(
    "small", f"train --use_cpu false --base_steps 0 --max_positions 64 --name_pool 16 --analyze false {quick}"
)
run("evaluation", f"evaluate --model {chat_model} --depths 1 --episodes 2 --max_new_tokens 4")
run("analysis", f"analyze --model {folder}/small --device sim --depth 1 --probes 4 --episodes 4")
gc.collect()
note_memory(PPOTrainer, "collect_rollout", "training")
note_memory(PreTrainedModel, "save_pretrained", "saving")
note_memory(sys.modules["training.runs.summary"], "evaluate", "evaluating")
chat = f"--model_name_or_path {chat_model} --use_peft --beta 0.1 --call_steps 1 --max_new_tokens 4"
run("chat", f"train {chat} --bf16 {quick}")
simulated_device.imitated = "mps"
run("float32", f"train {chat} {quick}")
run("on-cpu", f"train --model_name_or_path {chat_model} --use_cpu --max_new_tokens 2 {quick}")
run("on-cpu", f"train --resume_from_checkpoint {folder}/on-cpu --max_steps 2")

logits = torch.randn(8, 50_000)
draws, before = torch.rand(8).tolist(), simulated_device.counts["bytes_to_host"]
logits[:, 20:] -= 20
seen["same_tokens"] = torch.equal(sample(logits.to("sim"), draws, 1.0), sample(logits, draws, 1.0))
seen["bytes_to_sample"] = simulated_device.counts["bytes_to_host"] - before
print(json.dumps(seen))
