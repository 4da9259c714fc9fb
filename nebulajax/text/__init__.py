"""Text to tokens and back: tokenizers, chat templates, grammars, stop strings and replies."""
