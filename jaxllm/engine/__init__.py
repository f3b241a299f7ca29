"""From requests to tokens. `engine.Engine` is the way in; docs/architecture.md is the tour."""
