"""`make cuda-check`: all that needs a card, in short stages that write one report. See docs/cuda.md."""
