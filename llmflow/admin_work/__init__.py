"""Bounds all that Django serves, so that it takes little from inference and nobody can starve another."""
