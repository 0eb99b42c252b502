"""Reads the file that `sacctmgr dump` writes."""
