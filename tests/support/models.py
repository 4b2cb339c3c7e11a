"""Tiny random models with a byte-level tokenizer, and small helpers for playing."""

from functools import cache
from importlib.resources import files

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from agents.evaluation.transcripts import read_episodes
from agents.rendering.words import build_tokenizer
from training import ModelRecipe, PPOConfig, PPOTrainer, chat_warmup
from training.options import RunOptions
from training.pretrain.small_model import build_model
from tree_tasks import Episode, Stream, TaskFamily, rules_text
from tree_tasks.interfaces import INTERFACES

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 4096}
LLAMA = SHAPE | {"num_key_value_heads": 2, "intermediate_size": 32}
KINDS = {
    "gpt2": SHAPE | {"resid_pdrop": 0.3, "attn_pdrop": 0.3},
    "gpt_neo": {
        "hidden_size": 32,
        "num_layers": 2,
        "num_heads": 4,
        "attention_types": [[["global", "local"], 1]],
        "window_size": 5,
    },
    "llama": LLAMA | {"attention_dropout": 0.3},
    "mistral": LLAMA | {"sliding_window": 6},
    "opt": SHAPE | {"ffn_dim": 32, "word_embed_proj_dim": 32},
    "gpt_neox": SHAPE | {"intermediate_size": 32},
    "qwen3_moe": LLAMA | {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2},
    "gemma3": LLAMA | {"head_dim": 8, "sliding_window": 6},
    "llama4_text": LLAMA | {"head_dim": 8, "intermediate_size_mlp": 32, "num_local_experts": 2},
    "cohere": LLAMA,
    "qwen2": LLAMA,
    "smollm3": LLAMA,
    "qwen3": LLAMA | {"head_dim": 8},
    "gemma2": LLAMA | {"head_dim": 8, "sliding_window": 6},
    "gpt_oss": LLAMA | {"head_dim": 8, "sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 1},
    "phi3": LLAMA,
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "lfm2": LLAMA | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "qwen3_5_text": LLAMA
    | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
    | dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8)
    | dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    "mamba": {"hidden_size": 32, "num_hidden_layers": 1},
}
TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor "
    "%}<|im_start|>assistant\n"
)
TEMPLATES = {
    "qwen": files("trl").joinpath("chat_templates/qwen3.jinja").read_text(encoding="utf-8"),
    "smollm2": files("trl").joinpath("chat_templates/smollm2.jinja").read_text(encoding="utf-8"),
    "drops_calls": TURNS,
    "rejects_system": "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    + TURNS,
    "drops_results": (
        "{% for m in messages if m.role != 'tool' %}{{ m.content }}{{ m.tool_calls }}\n{% endfor %}"
    ),
    "other_ending": TURNS.replace("<|im_end|>", "<|im_start|>"),
    "last_turn_only": "{{ messages[-1].content }}",
}


@cache
def byte_pairs():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    trainer = trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=["<|im_end|>", "<|im_start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    backend.train_from_iterator([rules_text(3), "<call> down <child> 1 </></call><call> up </call>"], trainer)
    return backend.to_str()


def save_tiny_lm(folder, kind, template=None, **changes):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(byte_pairs()),
        eos_token="<|im_end|>",
        chat_template=TEMPLATES.get(template),
    )
    ids = {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": 0}
    torch.manual_seed(0)
    settings = {"vocab_size": len(tokenizer), "initializer_range": 0.2} | ids | KINDS[kind] | changes
    if kind == "gemma3":  # It is multimodal, so all that is nested.
        settings = {
            "text_config": settings,
            "vision_config": SHAPE | {"intermediate_size": 32, "image_size": 32},
        }
    config = AutoConfig.for_model(kind, **settings)
    model = AutoModelForCausalLM.from_config(config)
    model.generation_config.update(do_sample=True, top_k=1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def random_agent(seed=0, k=3, **recipe):
    """The small model, untrained, with logits large enough to tell policies apart."""
    torch.manual_seed(seed)
    recipe = ModelRecipe(**{"max_positions": 512, "base_steps": 0} | recipe)
    tokenizer = build_tokenizer(k, 128, recipe.max_positions)
    return build_model(recipe, tokenizer, k=k, name_pool=128).eval(), tokenizer


def teach_syntax(model, tokenizer, args, steps, lengths, interfaces=("updown",)):
    """The warm-up on syntax, at a rate that suits a tiny model, with one chat of each length in a step."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chat_warmup, "RATE", 1e-2)
        patch.setattr(chat_warmup.sampler, "SYNTAX_GROUPS", [(length, 1) for length in lengths])
        interfaces = [INTERFACES.get(interface, interface) for interface in interfaces]
        return chat_warmup.warm_up(model, tokenizer, args, RunOptions(call_steps=steps), None, interfaces)


def make_trainer(
    folder, model, tokenizer, *, peft_config=None, tasks=None, callbacks=None, reward_funcs=(), **options
):
    defaults = {
        "name_pool": 128,
        "depths": [2],
        "max_steps": 4,
        "per_device_train_batch_size": 8,
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return PPOTrainer(
        model,
        PPOConfig(output_dir=str(folder), **defaults | options),
        tokenizer,
        tasks,
        callbacks,
        peft_config,
        reward_funcs=reward_funcs,
    )


def episodes(depth, count, *, lenient=False, **family):
    tasks = TaskFamily(depth, **family)
    return [Episode(tasks.task(7, index), Stream(index), lenient=lenient) for index in range(count)]


def at_root(k=3, interface=None):
    return Episode(TaskFamily(1, k).task(0, 0), interface=interface)


def transcripts(folder, *left_out):
    """An evaluation's episodes as text, in the order of their models and tasks."""
    played = sorted(
        read_episodes(folder), key=lambda each: (each.model, each.task.depth, each.record["number"])
    )
    return [each.transcript for each in played if each.model not in left_out]
