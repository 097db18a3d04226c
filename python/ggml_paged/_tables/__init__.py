"""What `Engine.map` and `ggml-paged generate` share: prompts from a table's rows, and columns from the answers."""
