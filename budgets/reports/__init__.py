"""Spend reports: the range, the query and the formats."""
