"""How an episode becomes token ids."""
