"""The families of models: the small one, the paper's, and pretrained ones. Start at `config.py`."""
