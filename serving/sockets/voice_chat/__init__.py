"""The WebSocket /v1/realtime of a model that chats: a conversation by voice, in OpenAI's Realtime API."""
