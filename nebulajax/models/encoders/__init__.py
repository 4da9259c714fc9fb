"""Models that read a whole sequence at once: those that embed texts, and towers for images."""
