"""Matmul and paged attention: a plain-XLA reference, and a tuned version per platform."""
