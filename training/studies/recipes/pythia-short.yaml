# The short recipe, as pretrained.yaml has it, on a model with rotary positions.
model_name_or_path: EleutherAI/pythia-70m
