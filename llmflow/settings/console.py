"""Settings for the console: its templates and static files."""

CONSOLE_APPS = ["llmflow.console"]
CONSOLE_MIDDLEWARE: list[str] = []
