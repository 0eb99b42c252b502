"""A key or an access token becomes a caller."""
