"""SCIM 2.0, through which an identity provider pushes people and groups."""
