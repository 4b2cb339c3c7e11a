# SmolLM2 learns to search in one interface, on trees no deeper than 2. This recipe suits a laptop.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
format: chat
max_new_tokens: 32
eval_depths: [2]
eval_episodes: 100

# The warm-up teaches syntax, and then recall. It is the same for every seed.
warm_up_seed: 102
call_steps: 16
call_layers: 13
recall_steps: 300
recall_tokens: 500
recall_layers: 22
# In one interface, reward does as well without steering vectors and switches.
switches: false

# PPO trains only the top layers, which leaves the recall below them as it is.
train_layers: 4
decisions_only: true
stages: [1:0.3+2:0.3+2full:0.4, 1:0.05+2:0.65+2full:0.3]
stage_episodes: [640, 896]
per_device_train_batch_size: 16
steps_per_generation: 2
num_iterations: 2
max_steps: 192
learning_rate: 2.0e-4
warmup_steps: 4
lr_scheduler_kwargs: {num_decay_steps: 112, decay_type: linear, min_lr_ratio: 0.3636}
detach_critic: true
head_lr_scale: 1.0
vf_coef: 0.05
# A low lambda teaches the legal moves. A high one then punishes an early up, whose cost comes late.
lam: 0.2
final_lam: 0.95
lam_fraction: 0.8
entropy_coef: 0.03
final_entropy_coef: 0.0075
exploration_coef: 0.04
later_exploration_coef: 0.04
exploration_fraction: 0.8
logging_steps: 8
save_steps: 16
save_total_limit: 1
