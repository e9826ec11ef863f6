"""Holds conversations in full duplex: every second the model hears a unit of sound, and listens or says a few words."""
