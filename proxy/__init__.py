"""The inference path. docs/architecture.md follows one request through its folders."""
