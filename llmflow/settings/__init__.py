"""Django's settings, derived from the configuration file."""

import logging
from pathlib import Path

import environ

from llmflow.core import config, secret_key
from llmflow.core.config.grammar import forget_parser
from llmflow.core.data_dir import prepare_data_dir
from llmflow.core.db import settings as db_settings
from llmflow.settings.console import *  # noqa: F403
from llmflow.settings.scim import *  # noqa: F403

_config = config.current()
forget_parser()

BASE_DIR = Path(__file__).resolve().parents[2]
DATA_DIR = prepare_data_dir(_config)
SECRET_KEY = secret_key.for_settings(_config, DATA_DIR)
DEBUG = environ.Env().bool("LLMFLOW_DEBUG", default=False)

# No link or redirect is built from the Host header, so any name may reach the gateway.
ALLOWED_HOSTS = ["*"]
APPEND_SLASH = False
ROOT_URLCONF = "llmflow.urls"

INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django_prometheus",
    "rest_framework",
    "drf_spectacular",
    "accounts",
    "accounts.identity",
    "accounts.scim",
    "budgets",
    "proxy",
    "proxy.batches",
    "llmflow",
    "llmflow.console",
]

MIDDLEWARE = [
    "django_prometheus.middleware.PrometheusBeforeMiddleware",
    "llmflow.middleware.RequestOriginMiddleware",
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "llmflow.middleware.MetricsMiddleware",
]

SILENCED_SYSTEM_CHECKS = [
    # Every page forbids framing in its Content-Security-Policy.
    "security.W002",
    # Sessions have a CSRF token of their own, which accounts.identity.sessions checks on every write.
    "security.W003",
    # TLS ends at the reverse proxy, so HSTS and the redirect to https are in deploy/nginx.conf.
    "security.W004",
    "security.W008",
]

DATABASES = {"default": db_settings.database(_config, DATA_DIR)}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
AUTH_USER_MODEL = "accounts.User"

TIME_ZONE = "UTC"
USE_I18N = False

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": [
        "accounts.api.authentication.BearerAuthentication",
        "accounts.identity.authentication.SessionAuthentication",
    ],
    "DEFAULT_PERMISSION_CLASSES": ["accounts.api.authentication.HasActor"],
    "DEFAULT_THROTTLE_CLASSES": ["accounts.api.authentication.ChangeRate"],
    "DEFAULT_PARSER_CLASSES": ["accounts.api.bodies.BoundedJSONParser"],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_CONTENT_NEGOTIATION_CLASS": "accounts.api.bodies.AlwaysJSON",
    "DEFAULT_PAGINATION_CLASS": "accounts.api.pagination.Pagination",
    "DEFAULT_SCHEMA_CLASS": "accounts.api.schema.AdminSchema",
    "EXCEPTION_HANDLER": "accounts.api.errors.handle_exception",
    "UNAUTHENTICATED_USER": None,
}

SPECTACULAR_SETTINGS = {
    "TITLE": "llmflow admin API",
    "VERSION": "1",
    "PREPROCESSING_HOOKS": ["accounts.api.schema.only_admin_routes"],
    # Naming each set of choices after its field would collide: several are called "kind".
    "POSTPROCESSING_HOOKS": [],
    "COMPONENT_SPLIT_PATCH": False,
    "APPEND_COMPONENTS": {"securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}}},
}

# A library's warning would otherwise be two lines of plain text, whatever the format.
logging.captureWarnings(True)

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {
        "text": {"()": "llmflow.core.logs.TextFormatter"},
        "json": {"()": "llmflow.core.logs.JsonFormatter"},
    },
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": _config.log_format}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {
        **{name: {"level": "INFO"} for name in ("llmflow", "accounts", "budgets", "proxy")},
        # A client's 4xx is not an event for the operator.
        "django": {"handlers": [], "level": "ERROR"},
    },
}
