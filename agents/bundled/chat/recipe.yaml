format_version: 3
k: 3
depths: [2, 3]
stages: ['2:0.5+2full:0.25+1find:0.25', '2:0.55+3full:0.15+2find:0.2+1find:0.1']
stage_episodes: [640, 384]
shape: perfect
branch_probability: 0.7
name_pool: 2048
format: chat
interface_shares: [0.75, 0.25]
max_new_tokens: 96
decisions_only: true
initial_value: 0.6
syntax_coef: 0.05
gamma: 0.95
lam: 0.8
final_lam: 0.8
lam_fraction: 1.0
final_entropy_coef: 0.0
vf_coef: 0.05
detach_critic: true
reinforce: false
advantage_std_floor: 0.2
exploration_coef: 0.008
later_exploration_coef: 0.0
exploration_fraction: 0.6
head_lr_scale: 2.0
train_embeddings: false
train_layers: 8
seed: 0
max_steps: 64
per_device_train_batch_size: 16
learning_rate: 2.0e-05
lr_scheduler_type: warmup_stable_decay
adam_beta2: 0.9
entropy_coef: 0.0
loss_type: bnpo
bf16: true
activation_checkpointing: false
lr_scheduler_kwargs: {num_decay_steps: 32, decay_type: linear}
warmup_steps: 0.0
steps_per_generation: 1
adam_beta1: 0.7
num_iterations: 1
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
call_steps: 8
call_layers: 13
recall_steps: 2500
recall_layers: 20
recall_tokens: 16000
warm_up_seed: 102
interface: [varied, updown]
model_revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
