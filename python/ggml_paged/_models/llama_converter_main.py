"""A script that runs llama.cpp's converter: TREE trust|distrust check FOLDER, or TREE trust|distrust convert ARGUMENTS.

For several architectures the converter tells transformers to run the checkpoint's own Python code. Under `distrust`
this script takes that permission away.
"""

import functools
import importlib
import runpy
import sys
from pathlib import Path
from typing import Any


def _forbid_remote_code() -> None:
    def distrusting(load: Any, *arguments: Any, **keywords: Any) -> Any:
        return load(*arguments, **keywords | {"trust_remote_code": False})

    transformers = importlib.import_module("transformers")
    for loader in (transformers.AutoConfig, transformers.AutoTokenizer):
        loader.from_pretrained = functools.partial(distrusting, loader.from_pretrained)


def _has_projector(folder: Path) -> bool:
    conversion = importlib.import_module("conversion")
    config = conversion.ModelBase.load_hparams(folder, False)
    text, projector = (conversion.get_model_architecture(config, kind) for kind in conversion.ModelType)
    if text not in conversion.TEXT_MODEL_MAP:
        sys.exit(f"it does not know the architecture {text}")
    return projector in conversion.MMPROJ_MODEL_MAP and not {"vision_config", "vision_encoder"}.isdisjoint(config)


def main(tree: str, trust: str, action: str, *arguments: str) -> None:
    sys.path[:1] = [tree, str(Path(tree, "gguf-py"))]
    if trust != "trust":
        _forbid_remote_code()
    if action == "check":
        print(_has_projector(Path(arguments[0])))
    else:
        sys.argv = [str(Path(tree, "convert_hf_to_gguf.py")), *arguments]
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
