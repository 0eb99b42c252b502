#!/usr/bin/env python3
"""The `llmflow` command, for use in a checkout."""

from llmflow.cli import main

if __name__ == "__main__":
    main()
