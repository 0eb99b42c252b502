"""Brings the database into line with the file: its organisations, teams, renames and audited values."""
