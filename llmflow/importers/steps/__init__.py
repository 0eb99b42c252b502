"""The steps of an import. Each adds what is new, tightens as the source has, and lifts nothing."""
