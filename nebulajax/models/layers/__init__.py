"""The modules of the decoder, with a file for each of `models.parts`."""
