"""Prepares speech for a talker, and trains it. Only `data`, `step` and `loop` need the `train` extra."""
