"""The models and servers that exist, their health, and the connections to them."""
