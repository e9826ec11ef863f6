"""From a conversation to an engine's request, and from its events to a reply in text and speech."""
