"""Orders prompts so that those which begin alike run together, while their common KV is still cached."""

import os
from collections.abc import Sequence

# Prompts belong together if this many more of their characters are equal. Fewer would not fill several blocks.
SHARED_CHARACTERS = 200

# Prompts may share an instruction, and then a document, and then one of its sections.
LEVELS = 4


def prefix_order(texts: Sequence[str]) -> list[int]:
    """Returns the texts' indices in the order to run them. A text moves only to follow an earlier one of its group."""

    def ordered(indices: list[int], levels: int) -> list[int]:
        if len(indices) <= 2 or levels == 0:
            return indices
        common = len(os.path.commonprefix([texts[index] for index in indices]))  # noqa: RUF071 - these are no paths
        groups: dict[object, list[int]] = {}
        for index in indices:
            start = texts[index][common : common + SHARED_CHARACTERS]
            groups.setdefault(start if len(start) == SHARED_CHARACTERS else index, []).append(index)
        return [index for group in groups.values() for index in ordered(group, levels - 1)]

    return ordered(list(range(len(texts))), LEVELS)
