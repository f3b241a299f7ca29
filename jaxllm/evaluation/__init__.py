"""Measuring models: their speed and their answers."""
