"""Notices of maintenance: setting and removing them, and what each replica knows of them."""
