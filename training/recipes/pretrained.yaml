# The defaults whenever --model_name_or_path is a pretrained model. With --use_peft the rate is ten times this.
learning_rate: 1.0e-4
per_device_train_batch_size: 32
steps_per_generation: 2
max_steps: 600
entropy_coef: 0.01
logging_steps: 4
save_steps: 40
save_total_limit: 1
eval_episodes: 200
