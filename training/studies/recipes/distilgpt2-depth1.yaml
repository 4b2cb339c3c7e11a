# Full fine-tuning at depth 1 only, in the model's own tokens. The other settings are own-tokens.yaml's.
model_name_or_path: distilbert/distilgpt2
single_tokens: false
depths: [1]
thresholds: [0.9]
max_steps: 100
