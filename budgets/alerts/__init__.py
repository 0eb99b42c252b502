"""Tells people when a budget nears its end or is spent, and when a grant is about to expire."""
