"""Training a LoRA adapter through the decoder that serves it."""
