"""Runs batches: takes their leases, feeds their lines to the pipeline, and stores what comes back."""
