"""What measures, checks or trains. Nothing that serves imports it."""
