"""Reads files of prompts and writes files of results, for `ggml-paged generate`."""
