# SmolLM2 learns to search through real tool calls. The last stage has trees of depth 3.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
format: chat
call_steps: 16
max_new_tokens: 16
train_layers: 13
decisions_only: true
stages: [1:0.5+2:0.2+2full:0.3, 1:0.1+2:0.63+2full:0.27, 2:0.3+3full:0.5+3:0.2]
stage_episodes: [1536, 2048, 1536]
per_device_train_batch_size: 16
steps_per_generation: 4
num_iterations: 2
max_steps: 640
learning_rate: 5.0e-5
warmup_steps: 8
lr_scheduler_kwargs: {num_decay_steps: 320, decay_type: linear}
detach_critic: true
head_lr_scale: 40
lam: 0.4
final_lam: 0.95
entropy_coef: 0.04
final_entropy_coef: 0.0
exploration_coef: 0.03
later_exploration_coef: 0.025
exploration_fraction: 0.65
logging_steps: 8
save_steps: 64
