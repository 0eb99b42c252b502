"""Daphne, made fit for long streams and for clients that misbehave, and the workers that run it."""
