"""The project: settings, routing, the server and the command line."""
