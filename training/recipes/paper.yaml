# The paper's model from zero weights, with an optimiser that suits a laptop. docs/results/paper.md lists the
# departures, and paper-exact.yaml has none.
architecture: paper
name_pool: 131
per_device_train_batch_size: 256
steps_per_generation: 1
max_steps: 2000
learning_rate: 0.3
attention_lr_scale: 0.4
adam_beta2: 0.99
lam: 1
vf_coef: 0
entropy_coef: 0.03
exploration_coef: 0.01
exploration_fraction: 0.5
