"""Images as users give them: where they may come from, and reading their files."""
