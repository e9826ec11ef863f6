"""Describes the family of Audio8 TTS Preview: a slow and a fast transformer, and the codec that comes with them."""
