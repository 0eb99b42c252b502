"""Bringing people into a team: reading a list, planning what it will do, sending links and accepting them."""
