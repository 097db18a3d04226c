"""Puts ggml-paged into a llama.cpp source tree.

CMake runs this package on its own, before the rest is built, so it imports only itself and the standard library.
"""
