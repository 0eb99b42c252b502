"""Tells people when a budget passes its soft limit or runs out."""
