"""Every write that the provider asks for. Call them inside `exclusively`, and reconcile afterwards."""
