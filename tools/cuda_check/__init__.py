"""`make cuda-check`: every check that needs a GPU, in short stages that write one report. See docs/cuda.md."""
