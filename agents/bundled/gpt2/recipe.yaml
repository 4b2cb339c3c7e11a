format_version: 1
k: 3
depths: [1, 2]
stages: ['1', '1:0.1+2:0.63+2full:0.27']
thresholds: [0.85, 0.7]
shape: perfect
branch_probability: 0.7
name_pool: 256
gamma: 1.0
lam: 0.5
final_lam: 0.9
final_entropy_coef: 0.005
vf_coef: 1.0
advantage_std_floor: 0.2
exploration_coef: 0.02
exploration_fraction: 0.75
head_lr_scale: 2.5
train_embeddings: false
train_layers: 2
context_actions: [24, 96, 96, 240]
seed: 0
max_steps: 864
per_device_train_batch_size: 3
learning_rate: 0.00015
lr_scheduler_type: warmup_stable_decay
adam_beta2: 0.98
entropy_coef: 0.04
loss_type: bnpo
bf16: false
activation_checkpointing: false
warmup_steps: 10.0
steps_per_generation: 8
single_tokens: true
keep_layers: '4'
lr_scheduler_kwargs: '{"num_decay_steps": 288, "decay_type": "linear"}'
model_name_or_path: distilbert/distilgpt2
model_revision: 2290a62682d06624634c1f46a6ad5be0f47f38aa
