"""What an organisation is shown of a period: its share of each pool, and with its usage, the statement."""
