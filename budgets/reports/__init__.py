"""Reads the ledger: spend reports, rankings, timelines and what each scope has spent."""
