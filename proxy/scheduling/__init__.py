"""Waiting for a slot: gives each request its turn, a server and a priority, by the rules in `fairshare`."""
