"""Prepares speech for a Local talker, and trains one. Only `data`, `step` and `loop` need the `train` extra."""
