"""ASGI in and out: routing, the HTTP sink, and the routes that the gateway answers itself."""
