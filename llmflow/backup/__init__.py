"""One file that holds a snapshot of the database, its audit head, the secret key and the spool."""
