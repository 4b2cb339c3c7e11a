# For development: an interface is drawn for each episode, and the last stage has queries. It does not
# learn to search, because the model misspells too many names after this warm-up.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
format: chat
interface: [varied, updown]
interface_shares: [0.85, 0.15]
max_new_tokens: 96
eval_depths: [1, 2, 3]

# The warm-up teaches syntax, and then recall. It is the same for every seed.
warm_up_seed: 102
call_steps: 8
call_layers: 13
recall_steps: 680
recall_layers: 20

# PPO trains only the top layers, which leaves the recall below them as it is.
train_layers: 7
decisions_only: true
stages: [1:0.4+2full:0.6, 1:0.1+2:0.5+2full:0.4, 2:0.5+3full:0.2+2find:0.3]
stage_episodes: [640, 896, 512]
per_device_train_batch_size: 16
steps_per_generation: 2
num_iterations: 2
max_steps: 256
learning_rate: 1.0e-4
warmup_steps: 4
lr_scheduler_kwargs: {num_decay_steps: 176, decay_type: linear}
detach_critic: true
head_lr_scale: 1.0
vf_coef: 0.05
gamma: 0.98
lam: 0.2
final_lam: 0.95
lam_fraction: 0.6
entropy_coef: 0.03
final_entropy_coef: 0.0
exploration_coef: 0.04
later_exploration_coef: 0.04
exploration_fraction: 0.6
logging_steps: 8
save_steps: 32
save_total_limit: 2
