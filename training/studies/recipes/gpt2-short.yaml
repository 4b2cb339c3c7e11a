# The short recipe, as pretrained.yaml has it.
model_name_or_path: openai-community/gpt2
