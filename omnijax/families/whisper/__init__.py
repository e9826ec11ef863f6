"""Holds Whisper, which transcribes speech and finds when each word of a text is spoken."""
