"""Measuring speed and checking exactness on the machine at hand."""
