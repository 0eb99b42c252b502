"""Settings for the console: its templates and static files."""

from pathlib import Path

from llmflow.core import config

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has templates/ and static/ inside the package, and a checkout has them beside it.
FRONT_END_DIR = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent

# Django writes a body above this size to a file, and a playground prompt must never reach the disk.
FILE_UPLOAD_MAX_MEMORY_SIZE = config.current().limits.max_body_bytes

MESSAGE_STORAGE = "django.contrib.messages.storage.cookie.CookieStorage"

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [FRONT_END_DIR / "templates"],
        "OPTIONS": {
            "builtins": ["llmflow.console.ui.template_filters"],
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.messages.context_processors.messages",
            ],
        },
    }
]
