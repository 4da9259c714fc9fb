"""The production scheduler and worker control, on a virtual clock and timed devices."""
