# A Llama-style chat model with LoRA and a KL penalty, on top of the defaults in own-tokens.yaml.
# Depth 1 only: an episode costs it several times what it costs distilgpt2.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
depths: [1]
thresholds: [0.9]
max_steps: 100
use_peft: true
lora_target_modules: all-linear
beta: 0.001
