"""Quantized matrices: their one form, rounding into it, and the checkpoints' `methods` to it."""
