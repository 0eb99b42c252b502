"""Organisations, teams, projects, people and keys, and who may do what to them."""
