format_version: 1
k: 3
depths: [2, 2, 3]
stages: ['1:0.3+2:0.3+2full:0.4', '1:0.05+2:0.65+2full:0.3', '2:0.3+3full:0.4+3:0.3']
stage_episodes: [640, 896, 512]
shape: perfect
branch_probability: 0.7
name_pool: 2048
format: chat
max_new_tokens: 16
decisions_only: true
gamma: 1.0
lam: 0.2
final_lam: 0.95
lam_fraction: 0.6
final_entropy_coef: 0.0
vf_coef: 0.05
detach_critic: true
reinforce: false
advantage_std_floor: 0.2
exploration_coef: 0.04
later_exploration_coef: 0.04
exploration_fraction: 0.6
head_lr_scale: 1.0
train_embeddings: false
train_layers: 4
seed: 1
max_steps: 256
per_device_train_batch_size: 16
learning_rate: 0.0002
lr_scheduler_type: warmup_stable_decay
adam_beta2: 0.98
entropy_coef: 0.03
loss_type: bnpo
bf16: true
activation_checkpointing: false
lr_scheduler_kwargs: {num_decay_steps: 176, decay_type: linear}
warmup_steps: 4.0
steps_per_generation: 2
num_iterations: 2
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
call_steps: 16
call_layers: 13
recall_steps: 300
recall_layers: 22
warm_up_seed: 102
model_revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
