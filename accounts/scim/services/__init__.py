"""Every write that SCIM asks for. Call them inside `locked_transaction`, and reconcile roles afterwards."""
