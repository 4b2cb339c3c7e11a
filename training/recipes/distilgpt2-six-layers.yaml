# distilgpt2.yaml, with no layer dropped. The top two are trained.
keep_layers: all
model_name_or_path: distilbert/distilgpt2
context_actions: [24, 96, 96, 240]
per_device_train_batch_size: 3
steps_per_generation: 8
max_steps: 864
learning_rate: 1.5e-4
lr_scheduler_kwargs: {num_decay_steps: 288, decay_type: linear}
exploration_fraction: 0.75
logging_steps: 8
eval_depths: [1, 2, 3, 4]
