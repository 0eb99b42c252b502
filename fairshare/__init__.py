"""Who gets the next slot. No Django and no I/O; the time is always an argument."""
