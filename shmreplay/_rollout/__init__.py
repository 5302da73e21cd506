"""`RolloutBuffer`: on-policy steps in a block of lanes, each filled by one collector. No ring."""
