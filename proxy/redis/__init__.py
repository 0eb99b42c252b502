"""What replicas share through Redis or Valkey. docs/replicas.md explains the whole."""
