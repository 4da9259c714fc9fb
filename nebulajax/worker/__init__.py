"""A worker process: pure control logic around one model on one device."""
