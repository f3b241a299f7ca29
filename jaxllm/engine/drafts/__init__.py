"""Guessing tokens ahead. A guess is kept only if the model draws it, so only speed changes."""
