# SmolLM2 learns to search through tools that are drawn for each episode, and to follow a query.
# The last stage has trees of depth 3.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
format: chat
interface: [varied, updown]
interface_shares: [0.75, 0.25]
max_new_tokens: 96
eval_depths: [2]
eval_episodes: 50

# The warm-up teaches syntax, and then recall. It is the same for every seed, and is done only once.
warm_up_seed: 102
call_steps: 8
call_layers: 13
recall_steps: 2500
recall_tokens: 16000
recall_layers: 20

# PPO trains only the top layers, which leaves the recall below them as it is.
train_layers: 8
decisions_only: true
stages: [2:0.5+2full:0.25+1find:0.25, 2:0.55+3full:0.15+2find:0.2+1find:0.1]
stage_episodes: [640, 384]
# Each step has fresh games, so that clipping does not hold the switches back.
per_device_train_batch_size: 16
steps_per_generation: 1
num_iterations: 1
max_steps: 64
learning_rate: 2.0e-5
adam_beta1: 0.7
adam_beta2: 0.9
warmup_steps: 0
lr_scheduler_kwargs: {num_decay_steps: 32, decay_type: linear}
detach_critic: true
initial_value: 0.6
head_lr_scale: 2.0
vf_coef: 0.05
syntax_coef: 0.05
gamma: 0.95
# A lower lambda would not punish an early up, whose cost comes late.
lam: 0.8
entropy_coef: 0.0
final_entropy_coef: 0.0
exploration_coef: 0.008
later_exploration_coef: 0.0
exploration_fraction: 0.6
logging_steps: 2
save_steps: 8
save_total_limit: 2
