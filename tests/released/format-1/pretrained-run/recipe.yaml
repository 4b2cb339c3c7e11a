format_version: 1
k: 3
depths: [1, 2]
thresholds: [0.85, 0.85]
shape: perfect
branch_probability: 0.7
name_pool: 2048
gamma: 1.0
lam: 0.3
vf_coef: 1.0
advantage_std_floor: 0.2
exploration_coef: 0.06
exploration_fraction: 0.7
attention_lr_scale: 0.03
train_embeddings: false
seed: 0
max_steps: 4
per_device_train_batch_size: 16
learning_rate: 3.0e-05
lr_scheduler_type: warmup_stable_decay
adam_beta2: 0.98
entropy_coef: 0.06
loss_type: bnpo
bf16: false
activation_checkpointing: false
warmup_steps: 10.0
steps_per_generation: 2
model_name_or_path: pretrained
