"""What a model is and computes, and how its checkpoint is loaded."""
