"""Scheduling, prefix reuse, context shift, speculation and conversations."""
