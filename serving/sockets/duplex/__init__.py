"""Serves /v1/realtime for a model that listens while it speaks, in the events that vllm-omni's clients know."""
