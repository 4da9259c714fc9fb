"""Talking with a model in a terminal, or through pipes."""
