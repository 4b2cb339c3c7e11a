from hub_cards.commands import push_command as main  # noqa: F401  SHIM
