"""The database: its settings, and queries from async code."""
