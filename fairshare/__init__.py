"""The rules that decide which request gets the next slot. No Django and no I/O; the time is an argument."""
