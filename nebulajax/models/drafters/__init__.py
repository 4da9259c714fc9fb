"""A file for each way to propose tokens that is not a draft model: lookup, and the heads."""
