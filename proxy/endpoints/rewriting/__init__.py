"""Turns what a client sent into what an engine may be given."""
