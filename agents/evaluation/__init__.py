"""Putting any agent through the same tasks, resumably."""
