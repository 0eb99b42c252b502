"""Every write that the provider asks for. Call them inside `locked_transaction`, and reconcile afterwards."""
