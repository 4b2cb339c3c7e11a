# A control for distilgpt2-short: no layer is dropped. The top two are trained.
model_name_or_path: distilbert/distilgpt2
keep_layers: all
