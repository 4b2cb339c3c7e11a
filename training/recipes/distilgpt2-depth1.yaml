# Full fine-tuning at depth 1 only, on top of the defaults in pretrained.yaml.
model_name_or_path: distilbert/distilgpt2
depths: [1]
thresholds: [0.9]
max_steps: 100
