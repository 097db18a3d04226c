"""Puts ggml-paged into a llama.cpp source tree.

CMake runs this package by itself, before the rest exists, so it imports the standard library alone.
"""
