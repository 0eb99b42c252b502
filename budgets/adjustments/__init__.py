"""Corrections to what was charged: an amount, or a period's usage repriced. Records are never edited."""
