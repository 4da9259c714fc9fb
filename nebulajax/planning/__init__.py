"""From a config to a plan: where each worker runs, its memory, and what its jobs cost."""
