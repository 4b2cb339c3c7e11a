"""Only tests still import this name."""

FrozenStates = dict
