"""Settings for django-scim2."""
