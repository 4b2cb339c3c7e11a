# A Llama-style chat model with LoRA and a KL penalty, on top of the defaults in pretrained.yaml.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
thresholds: [0.9]
use_peft: true
lora_target_modules: all-linear
beta: 0.001
