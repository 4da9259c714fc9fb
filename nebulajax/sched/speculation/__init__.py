"""How far to speculate, from how often proposals are accepted and what they cost."""
