"""The HTML pages, over the same services as the admin API."""
