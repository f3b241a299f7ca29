"""Tool calls in each model's own syntax: finding it, and its prompts, grammar and reader."""
