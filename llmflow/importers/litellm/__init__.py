"""Reads LiteLLM's configuration and database."""
