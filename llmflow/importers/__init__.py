"""Copies data from another database into this installation."""
