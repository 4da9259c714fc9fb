"""Trains a draft on its target's answers to the user's own prompts."""
