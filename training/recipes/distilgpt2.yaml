# Full fine-tuning, on top of the defaults in pretrained.yaml.
model_name_or_path: distilbert/distilgpt2
thresholds: [0.9]
