"""Puts a conversation through the model's chat template, so that every part reaches the prompt."""
