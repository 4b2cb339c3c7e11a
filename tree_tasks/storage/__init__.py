"""Writing and checking our files: atomic writes, format versions, and who owns what in a folder."""
