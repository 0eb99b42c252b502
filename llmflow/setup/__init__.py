"""A first configuration, and an engine to try it on."""
