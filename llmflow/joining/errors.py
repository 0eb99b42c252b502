class JoinError(Exception):
    """Ends the command. The message names the cause, and never holds the token."""
