"""The front end: it plans memory, supervises the workers and drives the scheduler."""
