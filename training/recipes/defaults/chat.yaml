# The defaults with --format chat. They suit a CPU: 2,048 episodes, in rollouts of 32.
format: chat
stages: [1, 1:0.2+2:0.56+2full:0.24]
thresholds: [0.85, 0.8]
per_device_train_batch_size: 8
steps_per_generation: 4
max_steps: 256
learning_rate: 8.0e-5
warmup_steps: 8
lr_scheduler_kwargs: {num_decay_steps: 64, decay_type: linear}
head_lr_scale: 2.0
final_lam: 0.8
final_entropy_coef: 0.01
# Depth 1 never rewards up at an open node, and leaves it too unlikely to be tried where depth 2 needs it.
later_exploration_coef: 0.15
exploration_fraction: 0.8
logging_steps: 4
save_steps: 16
save_total_limit: 1
eval_episodes: 200
# It would need more memory than training does. Run `tree-tasks analyze` afterwards.
analyze: false
