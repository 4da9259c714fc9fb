"""Command-line entry points: `python -m launch.<name> --help`."""
