"""Turns one record of a file, such as a JSON object or a table's row, into a request."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._errors import InvalidArgumentError
from .chats import Chat, chat_of, sharegpt_messages

IDS = ("id", "custom_id")
CHAT_URL, COMPLETION_URL = "/v1/chat/completions", "/v1/completions"
MAX_CHOICES = 128

# These are the options that a record may set, with their types in JSON. None of them names a file.
_NUMBER = (int, float)
OPTION_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("max_tokens", "min_tokens", "seed", "top_k", "prompt_logprobs", "top_logprobs"), (int,)),
    **dict.fromkeys(("temperature", "top_p", "min_p", "typical_p"), _NUMBER),
    **dict.fromkeys(("repeat_penalty", "frequency_penalty", "presence_penalty"), _NUMBER),
    **dict.fromkeys(("ignore_eos", "add_generation_prompt", "continue_final_message"), (bool,)),
    **dict.fromkeys(("logit_bias", "json_schema", "response_format", "chat_template_kwargs"), (dict,)),
    **dict.fromkeys(("stop_token_ids", "tools"), (list,)),
    **dict.fromkeys(("grammar", "cache_salt"), (str,)),
    "logprobs": (int, bool),
    "stop": (str, list),
}
_SYNONYMS = dict.fromkeys(("max_completion_tokens", "max_new_tokens", "n_predict"), "max_tokens")
_SYNONYMS["repetition_penalty"] = "repeat_penalty"
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", dict: "an object", list: "a list"}

# A record with one of these fields is a request. A file whose prompts are in any other field is a data set.
PROMPT_FIELDS = ("prompt", "messages", "conversations")


@dataclass(frozen=True)
class BatchCall:
    """The parts of a line of an OpenAI batch file that its answer repeats or depends on."""

    url: str = ""
    model: object = None
    choices: int = 1


Content = str | list[int] | Chat | InvalidArgumentError


@dataclass(frozen=True, slots=True)
class Record:
    place: str  # This is how an error names the record, such as "line 3".
    content: Content  # For a bad record, this is the error that says what is wrong.
    ids: Mapping[str, object] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    call: BatchCall | None = None


def field_name(name: str) -> str:
    """Returns the usual spelling of a field's or a column's name, so that "Max Tokens" gives "max_tokens"."""
    plain = re.sub(r"[\s-]+", "_", name.strip().casefold())
    return _SYNONYMS.get(plain, plain)


def content_of(fields: Mapping[str, Any], options: Mapping[str, Any]) -> Content:
    prompt, messages = fields.get("prompt"), fields.get("messages")
    if messages is not None:
        if prompt is not None:
            return InvalidArgumentError('give "prompt" or "messages", not both')
        return chat_of(messages, options)
    if isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt)):
        return prompt
    return InvalidArgumentError(
        'expected {"prompt": ...} with a string or a list of token ids, or {"messages": [...]}; '
        "--column names another field"
    )


class RecordReader:
    """Reads the records of one file, and collects the names of the fields that it finds.

    column: the field that holds the prompt, in place of "prompt".
    option_fields: the fields that are options. With None, each field that has an option's name is that option.
    """

    def __init__(self, column: str | None, option_fields: Collection[str] | None) -> None:
        self.column = column
        self.option_fields = option_fields
        self.ignored: set[str] = set()
        self.found_options: set[str] = set()

    def read(self, place: str, value: object) -> Record:
        fields = _by_usual_name(value) if isinstance(value, dict) else {"prompt": value}
        ids = {name: fields[name] for name in IDS if name in fields}
        call = None
        try:
            if self._is_batch_call(fields):
                call = BatchCall()
                call, fields = _batch_call(fields)
            elif self.column is not None and isinstance(value, dict):
                fields = _with_prompt_from(self.column, fields)
            turns = system = None
            if is_sharegpt := "conversations" in fields and not fields.keys() & {"prompt", "messages"}:
                turns, system = fields.pop("conversations"), fields.pop("system", None)
            options = _options_in(self._option_fields_of(fields, call))
            if is_sharegpt:
                return Record(place, chat_of(sharegpt_messages(turns, system), options, True), ids, options, call)
            return Record(place, content_of(fields, options), ids, options, call)
        except InvalidArgumentError as error:
            return Record(place, error, ids, call=call)

    def _is_batch_call(self, fields: Mapping[str, Any]) -> bool:
        """A data set may have the fields "url" and "body" too, but its body is text."""
        if "body" not in fields or not fields.keys() & {"url", "custom_id"} or fields.keys() & {"prompt", "messages"}:
            return False
        return self.column is None or isinstance(fields["body"], dict)

    def _option_fields_of(self, fields: Mapping[str, Any], call: BatchCall | None) -> dict[str, Any]:
        names = OPTION_TYPES if call is not None or self.option_fields is None else self.option_fields
        self.ignored.update(name for name in fields if name not in names and name not in ("prompt", "messages", *IDS))
        options = {name: value for name, value in fields.items() if name in names}
        self.found_options.update(options)
        return options


def _by_usual_name(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Of two spellings of one name, the usual one wins."""
    usual = {name: value for name, value in fields.items() if field_name(name) == name}
    return {field_name(name): value for name, value in fields.items()} | usual


def _with_prompt_from(column: str, fields: dict[str, Any]) -> dict[str, Any]:
    if field_name(column) not in fields:
        raise InvalidArgumentError(f"it has no field {column!r}, only {', '.join(map(repr, fields))[:200]}")
    value = fields.pop(field_name(column))
    is_chat = isinstance(value, list) and any(isinstance(turn, dict) for turn in value)
    others = {name: other for name, other in fields.items() if name not in ("prompt", "messages")}
    return others | {"conversations" if is_chat else "prompt": value}


def _batch_call(line: Mapping[str, Any]) -> tuple[BatchCall, dict[str, Any]]:
    if not isinstance(line["body"], dict):
        raise InvalidArgumentError('its "body" must be an object')
    body = _by_usual_name(line["body"])
    url = line.get("url", CHAT_URL if "messages" in body else COMPLETION_URL)
    if url not in (CHAT_URL, COMPLETION_URL):
        raise InvalidArgumentError(f"its url is {str(url)[:80]!r}, but only {CHAT_URL} and {COMPLETION_URL} are served")
    if (needed := "messages" if url == CHAT_URL else "prompt") not in body:
        raise InvalidArgumentError(f'a call to {url} needs "{needed}" in its body')
    choices = 1 if (given := body.pop("n", None)) is None else given
    if type(choices) is not int or not 1 <= choices <= MAX_CHOICES:
        raise InvalidArgumentError(f"n must be a whole number from 1 to {MAX_CHOICES}")
    return BatchCall(url, body.pop("model", None), choices), body


def _options_in(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keywords for `Engine.generate` and `Engine.chat_prompt`. A null leaves an option at its default."""
    options = {name: value for name, value in fields.items() if value is not None}
    for name, value in options.items():
        types = OPTION_TYPES[name]
        if int in types and isinstance(value, float) and value.is_integer():  # pandas writes 3.0 beside a null.
            options[name] = int(value)
        elif type(value) not in types:
            wanted = _TYPE_NAMES.get(float if float in types else types[0], "a string")
            raise InvalidArgumentError(f"{name} must be {wanted}, not {str(value)[:40]!r}")
    top_count = options.pop("top_logprobs", 0)
    if isinstance(options.get("logprobs"), bool) and options.pop("logprobs"):
        options["logprobs"] = top_count
    if (schema := _schema_in(options.pop("response_format", {}))) is not None:
        options["json_schema"] = schema
    return options


def _schema_in(response_format: Mapping[str, Any]) -> object:
    kind = response_format.get("type", "text")
    if kind not in ("text", "json_object", "json_schema"):
        raise InvalidArgumentError(
            f"response_format's type is {str(kind)[:40]!r}: use text, json_object or json_schema"
        )
    holder = response_format.get("json_schema")
    schema = (holder if isinstance(holder, dict) else response_format).get("schema")
    return None if kind == "text" else schema or {"type": "object"}
