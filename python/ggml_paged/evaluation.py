"""A model class for lm-evaluation-harness, which the extra "eval" installs.

Importing this module registers the class as "ggml-paged". `python -m ggml_paged.evaluation` is the harness's own
command line with that model added.
"""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from . import Engine, Error, InvalidArgumentError, Score, UnsupportedError
from ._engine import scoring
from ._engine.chat import chat_request
from ._engine.prompts import CheckedPrompt

_SAMPLING = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "seed")}
_SAMPLING |= {"repetition_penalty": "repeat_penalty", "min_new_tokens": "min_tokens"}


@register_model("ggml-paged")
class PagedLM(TemplateLM):  # type: ignore[misc]
    """Evaluates a model on an `Engine`, which batches the requests and computes a shared few-shot prefix once.

    Each result goes to the harness's cache (--use_cache) as it is done, so a run that is stopped keeps its results.

    pretrained: a model's name as for `Engine`, or an engine.
    max_length: the most tokens that the model sees. A longer context loses its start, as in the harness's `hf` model.
    max_gen_toks: the most tokens to generate, where a task does not say.
    batch_size, max_batch_size, device: the harness passes these to every model. They are ignored.
    settings: the other arguments of `Engine`, such as threads and kv_tokens.
    """

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | Engine,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        batch_size: object = None,
        max_batch_size: object = None,
        device: object = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        self.engine = pretrained if isinstance(pretrained, Engine) else Engine(pretrained, **settings)
        self._name = self.engine.info.description if isinstance(pretrained, Engine) else os.fspath(pretrained)
        most = self.engine.info.max_length - 1
        self.max_length = min(max_length or most, most)
        self.max_gen_toks = max_gen_toks

    @property
    def eot_token_id(self) -> int:
        if self.engine.info.end_token is None:
            raise UnsupportedError("this model has no end-of-text token, which the harness needs")
        return self.engine.info.end_token

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.engine.info.start_token is None else self.engine.info.start_token

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.engine.info.chat_template if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        settings = {} if add_generation_prompt else {"continue_final_message": True}
        return self.engine._driver.apply_template(chat_request(self.engine.info, chat_history, settings).json)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: object) -> list[int]:
        tokens = self.engine.tokenize(string)
        has_added_start = self.engine.tokenize("")[:1] == [self.engine.info.start_token]
        is_doubled = tokens[:2] == [self.engine.info.start_token] * 2
        return tokens[1:] if has_added_start and (add_special_tokens is False or is_doubled) else tokens

    def _score(
        self, pairs: Sequence[tuple[list[int], list[int]]], on_score: Callable[[int, Score], None]
    ) -> list[Score]:
        for _, continuation in pairs:
            if len(continuation) > self.max_length:
                raise InvalidArgumentError(
                    f"a continuation has {len(continuation)} tokens, past max_length {self.max_length}"
                )
        cut = ((context[len(after) - self.max_length - 1 :], after) for context, after in pairs)
        return scoring.score(self.engine._driver, self.engine._submitter, cut, {}, on_score)

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], **_: object
    ) -> list[tuple[float, bool]]:
        def save(index: int, score: Score) -> None:
            self.cache_hook.add_partial("loglikelihood", requests[index][0], (score.logprob, score.is_greedy))

        scores = self._score([(context, continuation) for _, context, continuation in requests], save)
        return [(score.logprob, score.is_greedy) for score in scores]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        windows = [
            list(
                map(
                    make_disjoint_window,
                    get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1),
                )
            )
            for (text,) in (request.args for request in requests)
        ]
        text_of_window = [text for text, of_one_text in enumerate(windows) for _ in of_one_text]
        logprobs: list[dict[int, float]] = [{} for _ in requests]

        def save(window: int, score: Score) -> None:
            text = text_of_window[window]
            logprobs[text][window] = score.logprob
            if len(logprobs[text]) == len(windows[text]):
                total = math.fsum(logprobs[text].values())
                self.cache_hook.add_partial("loglikelihood_rolling", requests[text].args, total)

        self._score([window for of_one_text in windows for window in of_one_text], save)
        return [math.fsum(of_one_text.values()) for of_one_text in logprobs]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        prompts = [self._prompt_of(*request.args) for request in requests]
        texts = []
        with closing(self.engine.generate_each(prompts)) as outcomes:
            for request, outcome in zip(requests, outcomes, strict=True):
                if isinstance(outcome, Error):
                    raise outcome
                self.cache_hook.add_partial("generate_until", request.args, outcome.text)
                texts.append(outcome.text)
        return texts

    def _prompt_of(self, context: str, settings: dict[str, Any]) -> dict[str, Any]:
        given = normalize_gen_kwargs(settings, self.max_gen_toks)
        new_tokens = given["max_gen_toks"]
        if new_tokens >= self.max_length:
            raise InvalidArgumentError(
                f"max_gen_toks is {new_tokens}, which leaves no room in max_length {self.max_length}"
            )
        tokens = self.tok_encode(context)[new_tokens - self.max_length :] or [self.prefix_token_id]
        options = {ours: given[theirs] for theirs, ours in _SAMPLING.items() if theirs in given}
        options["temperature"] = options.get("temperature", 1.0) if given["do_sample"] else 0.0
        stops = [stop for stop in given["until"] if stop]
        return CheckedPrompt(options, prompt=tokens, max_tokens=new_tokens, stop=stops)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
