"""Other APIs, each a translation of its request into a chat's, and of the reply back."""
