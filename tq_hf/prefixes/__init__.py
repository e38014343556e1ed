"""`prefix_cache`: starting a call from the tokens of an earlier one."""
