"""Reads the ledger: spend reports, rankings and what each scope has spent."""
