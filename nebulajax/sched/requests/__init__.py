"""A request's life: its turn, its admission and pages, its phases, and recovery after a crash."""
