"""The front end: `LLM`, the loop that drives the scheduler, and the supervision of workers."""
