"""Every write to accounts. A service checks the right, validates, saves and audits, in one transaction.

It raises Django's `PermissionDenied` or `ValidationError`; the code "conflict" marks a name in use.
Disabling or revoking twice is harmless. The rights are in `accounts.rights`.
"""
