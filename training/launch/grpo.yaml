# A recipe for training/grpo.py. Its keys are TRL's, but for stage. It has not been tuned, or run on a GPU.
model_name_or_path: Qwen/Qwen3-4B-Instruct-2507
output_dir: runs/grpo
stage: 1:0.2+2:0.8
max_steps: 500
learning_rate: 2.0e-6
num_generations: 8
per_device_train_batch_size: 4
gradient_accumulation_steps: 8
max_completion_length: 128
use_vllm: true
vllm_mode: colocate
# Without this, vLLM wants a cache for all of the model's 262,144 positions. A game of depth 2 needs under 4,096.
vllm_max_model_length: 4096
save_steps: 50
