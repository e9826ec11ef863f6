"""Measures word error by listening to speech with Whisper."""
