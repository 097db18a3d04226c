"""Text generation with a model, and its comparison with stock llama.cpp."""
