"""The HTTP server: OpenAI's speech API over the engine."""
