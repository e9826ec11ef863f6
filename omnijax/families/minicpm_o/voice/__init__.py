"""Turns a clip into the `Voice` that the vocoder imitates: its codes, its mel frames and its speaker's vector."""
