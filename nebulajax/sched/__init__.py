"""The scheduler: a pure state machine that rebuilds batches from shared request pools."""
