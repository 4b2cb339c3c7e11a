# The defaults for a pretrained model that keeps its own tokens: with --use_peft, or --single_tokens false.
# With --use_peft the rate is ten times this. They suit a CPU: 8,000 episodes, in rollouts of 32.
stages: [1, 1:0.2+2:0.8]
learning_rate: 3.0e-5
warmup_steps: 10
per_device_train_batch_size: 16
steps_per_generation: 2
max_steps: 500
lam: 0.3
entropy_coef: 0.06
exploration_coef: 0.06
exploration_fraction: 0.7
logging_steps: 4
save_steps: 20
save_total_limit: 1
eval_episodes: 200
