"""The C API in Python: the op, the block cache and the scheduler, none of which needs a model."""
