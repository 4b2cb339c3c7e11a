"""The ways in which a language model chooses an action."""
