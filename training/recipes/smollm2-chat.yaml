# On top of chat.yaml. SmolLM2 writes no calls, so it gets the warm-up.
# Heads that look at earlier calls lie in layers 17 to 21 of its 30, so the top 13 are trained.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
format: chat
call_steps: 24
max_new_tokens: 32
train_layers: 13
eval_depths: [1, 2, 3]
