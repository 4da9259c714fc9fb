"""Measuring the real engine: profiles, prompts, load, and plots."""
