"""What replicas share through Redis or Valkey. docs/explanation/replicas.md explains the whole."""
