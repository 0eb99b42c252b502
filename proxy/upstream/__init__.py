"""Talking to an engine: the connection, its event stream, and what its failures mean."""
