"""The inference path. docs/explanation/architecture.md follows one request through its folders."""
