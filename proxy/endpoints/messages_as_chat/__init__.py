"""Serves Messages through chat completions, for a server that keeps cache scopes apart only there."""
