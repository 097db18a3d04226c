"""The kinds of model, and how the server and the engine are set up for each."""

from dataclasses import dataclass, field, replace

from tiny_models import write_full_lora, write_tiny_model

LETTERS = "abcd"
_DRAFTS = ("--spec-draft-p-min", 0, "--spec-draft-n-max", 3)
_NGRAMS = ("--spec-ngram-mod-n-match", 3, "--spec-ngram-mod-n-min", 1, "--spec-ngram-mod-n-max", 6)
_NGRAMS += ("--spec-ngram-map-k-size-n", 2, "--spec-ngram-map-k-size-m", 4)
_YARN = ("--rope-scaling", "yarn", "--rope-scale", 4)

# Six such windows and a micro-batch of 32 all but fill the window's pool of 256 cells.
_WIDE_WINDOW = ("--override-kv", "gemma3.attention.sliding_window=int:37")


@dataclass(frozen=True)
class Kind:
    architecture: str
    kv_type: str = "f16"
    flags: tuple = ()  # The oracle does not get these.
    drafts: str | None = None  # This is the server's --spec-type. Without it the server has our default drafts.
    adapters: tuple = ()  # These are their types. A quantised adapter cannot share a batch with the others.
    experts: int = 0
    in_engine: bool = True
    model_flags: tuple = ()  # The oracle gets these too.
    context: int | None = None  # An answer that reaches this length shifts its context.
    pools: tuple = (256, 512, 1024)  # These are the values of -c.
    is_opaque: bool = False  # The index keeps whole sequences, as for a cache of its own kind.

    @property
    def has_default_drafts(self):
        """No fused op computes LFM2's convolution."""
        return self.architecture != "lfm2"


KINDS = {
    "plain": Kind("llama"),
    "quantised-kv": Kind("llama", kv_type="q8_0"),
    "window": Kind("gemma3"),
    "full-window": Kind("gemma3", flags=("--swa-full",), in_engine=False),
    "delta-net": Kind("qwen35"),
    "short-conv": Kind("lfm2"),
    "m-rope": Kind("qwen2vl"),
    "draft": Kind("llama", drafts="draft-simple", in_engine=False),
    "window-draft": Kind("gemma3", drafts="draft-simple", in_engine=False),
    "hybrid-draft": Kind("lfm2", drafts="draft-simple", in_engine=False),
    "mtp": Kind("qwen35", drafts="draft-mtp", in_engine=False),
    "adapters": Kind("llama", adapters=("F16", "F32", "Q8_0"), experts=4),
    "hybrid-adapters": Kind("lfm2", drafts="draft-simple", adapters=("F16", "BF16"), in_engine=False),
    "yarn-shift": Kind("llama", model_flags=_YARN, context=96, in_engine=False),
    # llama.cpp turns context shifts off unless the window's pool is as large as the other.
    "window-shift": Kind(
        "gemma3", drafts="draft-simple", model_flags=_WIDE_WINDOW, context=96, pools=(256,), in_engine=False
    ),
    "default-shift": Kind("gemma3", model_flags=_WIDE_WINDOW, context=96, pools=(256,), in_engine=False),
    "ngrams": Kind("llama", flags=_NGRAMS, drafts="ngram-map-k,ngram-mod", context=96, in_engine=False),
    "hybrid-ngrams": Kind("lfm2", flags=_NGRAMS, drafts="ngram-mod,ngram-cache", in_engine=False),
    "hybrid-shift": Kind("lfm2", flags=_NGRAMS, drafts="ngram-mod,ngram-cache", context=96, in_engine=False),
}
KINDS |= {
    f"opaque-{name}": replace(KINDS[name], is_opaque=True, in_engine=False)
    for name in ("ngrams", "mtp", "window-shift")
}


@dataclass
class Files:
    """Writes the models of one kind into `folder`."""

    kind: Kind
    folder: object
    adapters: list = field(init=False)

    def __post_init__(self):
        self.model = self._write("model", LETTERS)
        self.adapters = [
            write_full_lora(self.folder / f"lora-{i}.gguf", self.model, i, 3 + 2 * i, dtype)
            for i, dtype in enumerate(self.kind.adapters)
        ]

    def _write(self, name, letters):
        path, mtp = self.folder / f"{name}.gguf", self.kind.drafts == "draft-mtp"
        return write_tiny_model(
            path, self.kind.architecture, ascii_only=True, mtp=mtp, letters=letters, experts=self.kind.experts
        )

    def oracle_flags(self, mode="--kv-exact"):
        return [*self._model_flags(mode), "--spec-type", "none"]

    def _model_flags(self, mode):
        adapters = ["--lora", ",".join(map(str, self.adapters))] if self.adapters else []
        shifts = ["--context-shift", "--kv-unified-per-slot", self.kind.context] if self.kind.context else []
        kv_type = ["-ctk", self.kind.kv_type, "-ctv", self.kind.kv_type]
        return ["-m", self.model, mode, "-t", 1, *kv_type, *adapters, *shifts, *self.kind.model_flags]

    def server_flags(self, mode="--kv-exact"):
        """The draft model is the model itself, but for one letter that it never drafts."""
        flags = [*self._model_flags(mode), *self.kind.flags]
        if self.kind.drafts:
            flags += ["--spec-type", self.kind.drafts, *_DRAFTS]
        if self.kind.drafts == "draft-simple":
            flags += ["-md", self._write("draft", LETTERS[1:])]
        return flags
