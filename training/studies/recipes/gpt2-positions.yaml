# Stock GPT2LMHeadModel: learned positions, and no local layer. The base covers the lengths of depth 3.
architecture: gpt2
base_lengths: [8, 24, 48, 96]
eval_depths: [1, 2, 3, 4]
