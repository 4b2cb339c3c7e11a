# The short recipe: the defaults whenever --model_name_or_path is a pretrained model.
single_tokens: true
name_pool: 256
keep_layers: auto
train_layers: 2
stages: [1, 1:0.1+2:0.63+2full:0.27]
thresholds: [0.85, 0.7]
context_actions: [24, 96]
per_device_train_batch_size: 6
steps_per_generation: 4
max_steps: 320
learning_rate: 2.0e-4
warmup_steps: 10
head_lr_scale: 2.5
lam: 0.5
final_lam: 0.9
entropy_coef: 0.04
final_entropy_coef: 0.005
exploration_coef: 0.02
exploration_fraction: 0.6
logging_steps: 4
save_steps: 40
save_total_limit: 1
eval_episodes: 200
