"""CMake runs `python -m _patcher TREE COPY PROJECT` to make a patched copy of a llama.cpp tree."""

import sys
from pathlib import Path

from .places import PatchError
from .stage import stage

tree, copy, project = (Path(argument).resolve() for argument in sys.argv[1:])
try:
    stage(tree, copy, project)
except (PatchError, OSError) as error:
    sys.exit(str(error))
