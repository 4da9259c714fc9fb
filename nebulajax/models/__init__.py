"""Checkpoints, the decoder and sampling."""
