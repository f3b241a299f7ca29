"""Text on the host: tokenizers, chat templates, streaming, stop strings and grammars."""
