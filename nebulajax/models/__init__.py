"""Checkpoints, tokenizers, the decoder and sampling."""
