# A control for distilgpt2-short, with names and actions in GPT-2's own tokens.
extends: pretrained
model_name_or_path: distilbert/distilgpt2
single_tokens: false
keep_layers: 4
