"""The admin API for accounts, and what every admin route shares."""
