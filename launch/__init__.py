"""Command-line entry points: `python -m launch.<name> --help`."""

import nebulajax  # noqa: F401  # It refuses Windows in plain words, before `resource` is missed.
