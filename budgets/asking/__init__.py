"""Asking for more: whoever is under a budget asks, and whoever may raise it approves or declines."""
