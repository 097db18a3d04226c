"""Generation with a model."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ._cache import CacheStats
from ._errors import Error, InvalidArgumentError, NotFoundError, UnsupportedError
from ._models import resolve_model
from ._native import Handle, Struct, ffi, int32_array, lib, pointer_to, text_of, to_dataclass
from ._scheduler import FinishReason, SchedulerStats, take_results

Prompt = str | Sequence[int] | NDArray[np.integer]
OnLogits = Callable[[int, int, NDArray[np.float32]], None]

MAX_SAMPLES = 4096


@dataclass(frozen=True)
class Completion:
    index: int  # of the prompt
    text: str
    tokens: list[int]  # the new ones, the end of text included
    finish_reason: FinishReason
    cached_tokens: int


@dataclass(frozen=True)
class EngineStats(SchedulerStats, CacheStats):
    op_runs: int  # of the paged op: one for each paged layer of each step


@dataclass(frozen=True)
class EngineInfo:
    vocabulary_size: int
    max_length: int  # of a prompt and its new tokens together
    paged_layers: int
    stock_layers: int
    kv_bytes: int
    has_tokenizer: bool
    description: str  # what is paged, with which kernel, and why any layer is not
    chat_template: str | None


@contextmanager
def _naming_prompt(index: int) -> Iterator[None]:
    try:
        yield
    except Error as error:
        named = type(error)(f"prompt {index}: {error}")
        named.prompt_index = index
        raise named from None


class Engine(Handle):
    """A model, a pool of `kv_tokens` (8,192) and a scheduler that runs up to `max_sequences` (64) at once.

    `model` is anything that `resolve_model` takes. With `paged=False` the same scheduler drives stock placement and
    attention, in the mode that `flash_attention` and `kv_unified` choose. In a build with a GPU back end, `gpu_layers`
    (all) is llama.cpp's -ngl. GGML_PAGED_VERBOSE=1 shows llama.cpp's log.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        kv_tokens: int | None = None,
        max_sequences: int | None = None,
        paged: bool = True,
        exact: bool = False,
        kv_type: str = "f16",
        threads: int | None = None,
        *,
        block_size: int | None = None,
        batch_tokens: int | None = None,
        flash_attention: bool = True,
        kv_unified: bool = True,
        gpu_layers: int | None = None,
    ) -> None:
        if exact:
            raise UnsupportedError("this release has no exact mode: results may depend on the batch in their last bits")
        params = Struct(
            "engine_params",
            model_path=os.fsencode(resolve_model(model)),
            kv_type=kv_type,
            kv_tokens=kv_tokens,
            max_sequences=max_sequences,
            block_size=block_size,
            batch_tokens=batch_tokens,
            threads=threads,
            paged=bool(paged),
            flash_attention=bool(flash_attention),
            kv_unified=bool(kv_unified),
            gpu_layers=gpu_layers,
        )
        lib.ggml_paged_engine_set_quiet(os.environ.get("GGML_PAGED_VERBOSE", "0") in ("", "0"))
        super().__init__("engine", params.pointer)
        info = self._struct("get_info", "engine_info")
        template = text_of(info.chat_template) if info.chat_template else None
        self.info = to_dataclass(EngineInfo, info, description=text_of(info.description), chat_template=template)
        self._generating = False

    def generate(
        self,
        prompts: Iterable[Prompt] | str,
        max_tokens: int = 16,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        n: int = 1,
        cache_salt: str | None = None,
        *,
        seed: int | None = None,
        on_step: Callable[[], None] | None = None,
        on_logits: OnLogits | None = None,
        forced_tokens: Sequence[Sequence[int]] | None = None,
    ) -> list[Completion]:
        """`n` completions of each prompt, a string or a list of token ids, as one flat list in the prompts' order.

        If a prompt is refused, none is run. After any exception, Ctrl-C included, the engine is empty and usable.

        cache_salt: requests with different salts never share KV. This release shares none at all.
        seed: completion i of the list samples with `seed + i`.
        on_step: called after each batch, when `stats` and `blocks` may be read.
        on_logits: called with (prompt index, position, logits) for every position, and again if it is recomputed.
        forced_tokens: for each prompt, `max_tokens` tokens to take in place of the sampled ones.
        """
        if not 1 <= n <= MAX_SAMPLES:
            raise InvalidArgumentError(f"n is {n} but must be from 1 to {MAX_SAMPLES}")
        listed = [prompts] if isinstance(prompts, str) else list(prompts)
        if forced_tokens is not None and [len(tokens) for tokens in forced_tokens] != [max_tokens] * len(listed):
            raise InvalidArgumentError(f"forced_tokens must hold {max_tokens} tokens for each of {len(listed)} prompts")

        with self._own_requests() as prompt_of:
            for index, prompt in enumerate(listed):
                with _naming_prompt(index):
                    tokens = self._prompt_tokens(prompt)
                    for _ in range(n):
                        request = Struct(
                            "engine_request",
                            prompt=tokens,
                            prompt_length=len(tokens),
                            max_tokens=max_tokens,
                            temperature=temperature,
                            seed=None if seed is None else (seed + len(prompt_of)) % 0xFFFFFFFF,
                            ignore_eos=bool(ignore_eos),
                            keep_logits=on_logits is not None,
                            forced_tokens=int32_array(forced_tokens[index], "forced_tokens") if forced_tokens else None,
                        )
                        prompt_of[self._value("submit", "int64_t", request.pointer)] = index
            return self._run(prompt_of, on_step, on_logits)

    def tokenize(self, text: str) -> list[int]:
        """With the tokens that the model puts around a text. Special tokens written out in `text` are recognised."""
        try:
            data = text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgumentError(f"the text is not valid Unicode: {error}") from None
        tokens = ffi.new("int32_t **")
        with self._lock:
            count = self._value("tokenize", "int32_t", data, len(data), tokens)
            return list(tokens[0][0:count]) if count else []

    def detokenize(self, tokens: Sequence[int]) -> str:
        """Without special tokens. A character that is cut short becomes U+FFFD."""
        array = int32_array(tokens, "tokens")
        text = ffi.new("char **")
        with self._lock:
            size = self._value("detokenize", "size_t", pointer_to(array), len(array), text)
            return str(ffi.unpack(text[0], size).decode(errors="replace"))

    def stats(self) -> EngineStats:
        with self._lock:
            cache = to_dataclass(CacheStats, self._struct("get_cache_stats", "cache_stats"))
            scheduler = self._struct("get_scheduler_stats", "scheduler_stats")
            op_runs = self._struct("get_info", "engine_info").op_runs
        return to_dataclass(EngineStats, scheduler, op_runs=op_runs, **dataclasses.asdict(cache))

    def blocks(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """For each block of the pool: a sequence that holds it, or -1; and how many tokens it holds."""
        sequences, tokens = np.empty((2, self.stats().total_blocks), dtype=np.int32)
        self._call("get_blocks", len(sequences), pointer_to(sequences), pointer_to(tokens))
        return sequences, tokens

    def check(self) -> None:
        """Compares the pool with llama.cpp's cells, and raises Error at the first difference."""
        self._call("check")

    @contextmanager
    def _own_requests(self) -> Iterator[dict[int, int]]:
        """Has the engine to itself, and gives a map from request to prompt whose requests end with the block."""
        prompt_of: dict[int, int] = {}
        with self._locked():
            if self._generating:
                raise Error("generate cannot be called from its own callbacks")
            try:
                self._generating = True
                yield prompt_of
            except BaseException:
                for request in prompt_of if self._pointer is not None else ():
                    with suppress(NotFoundError):
                        self._call("abort", request)
                raise
            finally:
                self._generating = False

    def _prompt_tokens(self, prompt: Prompt) -> NDArray[np.int32]:
        if isinstance(prompt, str):
            # Some tokenizers would turn it into a lone start token.
            return int32_array(self.tokenize(prompt) if prompt else [], "the prompt")
        if not isinstance(prompt, Sequence | np.ndarray) or isinstance(prompt, bytes):
            raise InvalidArgumentError(f"a prompt is a string or a list of token ids, not {type(prompt).__name__}")
        return int32_array(prompt, "the prompt")

    def _run(
        self, prompt_of: dict[int, int], on_step: Callable[[], None] | None, on_logits: OnLogits | None
    ) -> list[Completion]:
        done: dict[int, Completion] = {}
        while len(done) < len(prompt_of):
            self._call("step")
            if on_logits is not None:
                self._deliver_logits(prompt_of, on_logits)
            for result in take_results(self):
                # A request is unknown if Ctrl-C came between its submission and our note of it.
                if (index := prompt_of.get(result.request)) is not None:
                    text = self.detokenize(result.tokens)
                    done[result.request] = to_dataclass(Completion, result, index=index, text=text)
            if on_step is not None:
                on_step()
        return [done[request] for request in prompt_of]

    def _deliver_logits(self, prompt_of: dict[int, int], on_logits: OnLogits) -> None:
        row = 0
        while (found := self._struct_if_found("get_logits", "logits", row)) is not None:
            row += 1
            if found.request in prompt_of:
                values = np.frombuffer(ffi.buffer(found.values, 4 * self.info.vocabulary_size), dtype=np.float32)
                on_logits(prompt_of[found.request], found.position, values.copy())
