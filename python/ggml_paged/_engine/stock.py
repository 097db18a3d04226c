"""Stock llama.cpp's four modes (`-kvu` and `-fa`, each on or off). A fair comparison must include the fastest."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .engine import Engine

# llama.cpp rounds each sequence's share of a split cache up to a multiple of this many cells.
CELL_ROUNDING = 256


@dataclass(frozen=True)
class StockMode:
    unified: bool
    flash: bool

    @property
    def flags(self) -> list[str]:
        return ["-kvu" if self.unified else "-no-kvu", "-fa", "on" if self.flash else "off"]

    def __str__(self) -> str:
        return " ".join(self.flags)

    def engine(self, model: Path, kv_tokens: int, max_sequences: int, **settings: Any) -> Engine:
        settings |= {"flash_attention": self.flash, "kv_unified": self.unified}
        return Engine(model, kv_tokens, max_sequences, paged=False, **settings)


STOCK_MODES = tuple(StockMode(unified, flash) for unified in (True, False) for flash in (False, True))


def kv_tokens_for(sequences: int, longest: int) -> int:
    """Returns the size of KV cache in which every mode holds all the sequences at once."""
    return sequences * -(-longest // CELL_ROUNDING) * CELL_ROUNDING
