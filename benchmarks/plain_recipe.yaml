# The recipe that the default was tuned from: 190,000 episodes after a base with short contexts and no echo.
name_size: 48
copy_init: false
base_steps: 3000
base_lengths: [8, 24, 48]
base_learning_rate: 3.0e-3
base_weight_decay: 0
base_echo: 0
base_sharpening: 1
max_steps: 2968
learning_rate: 1.0e-3
attention_lr_scale: 1
entropy_coef: 0.03
exploration_coef: 0.02
exploration_fraction: 0.4
