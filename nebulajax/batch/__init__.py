"""Files of prompts, and answering one into a file of results."""
