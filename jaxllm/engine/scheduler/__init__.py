"""Planning a step and committing its result, on the host alone. Nothing here imports JAX."""
