# A control for distilgpt2-short: no context is longer than a game of depth 2. It plays about as many actions.
model_name_or_path: distilbert/distilgpt2
context_actions: [24]
max_steps: 880
