"""The production scheduler and worker control, under faults that a seed replays."""
