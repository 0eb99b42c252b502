"""What pages are built from: forms, tables, charts and dialogs."""
