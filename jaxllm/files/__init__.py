"""What jaxllm reads and writes besides models: prompt caches, records and plain text."""
