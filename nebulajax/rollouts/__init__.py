"""For trainers: a model to differentiate, and a rollout class for Tunix."""
