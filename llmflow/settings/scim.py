"""Settings for django-scim2. It reads them, and imports what they name, at the first SCIM request."""

SCIM_SERVICE_PROVIDER = {
    "AUTH_CHECK_MIDDLEWARE": "accounts.scim.access.provider_only",
    "BASE_LOCATION_GETTER": "accounts.scim.access.base_url",
    "USER_MODEL_GETTER": "accounts.scim.models.user_model",
    "GROUP_MODEL": "accounts.scim.models.Group",
    "USER_ADAPTER": "accounts.scim.adapters.UserAdapter",
    "GROUP_ADAPTER": "accounts.scim.adapters.GroupAdapter",
    "USER_FILTER_PARSER": "accounts.scim.filters.UserSearch",
    "GROUP_FILTER_PARSER": "accounts.scim.filters.GroupSearch",
    "SCHEMAS_GETTER": "accounts.scim.discovery.schemas",
    "SERVICE_PROVIDER_CONFIG_MODEL": "accounts.scim.discovery.ServiceProviderConfig",
}
