"""What `init` and `quickstart` use: a first configuration, and a simulated engine to try it on."""
