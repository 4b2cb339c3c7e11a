"""Evaluations and training runs side by side."""
