"""The scheduler: a pure state machine that rebuilds each batch from all the waiting requests."""
