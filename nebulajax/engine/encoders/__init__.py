"""The processes of a tower and of embedding models, and the work that waits for them."""
