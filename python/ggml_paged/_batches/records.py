"""Turns one record of a file, such as a JSON object or a table's row, into a request."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._errors import InvalidArgumentError
from .._tables.template import Template, text_of_cell
from .chats import Chat, chat_of, is_chat, sharegpt_messages
from .known_shapes import in_usual_shape, mt_bench_turns
from .names import IDS, OPTION_TYPES, field_name, is_id
from .responses import chat_body_of

CHAT_URL, COMPLETION_URL = "/v1/chat/completions", "/v1/completions"
RESPONSES_URL, EMBEDDINGS_URL = "/v1/responses", "/v1/embeddings"
_NEEDED_FIELDS = {CHAT_URL: "messages", COMPLETION_URL: "prompt", RESPONSES_URL: "input", EMBEDDINGS_URL: "input"}
MAX_CHOICES = 128

_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", dict: "an object", list: "a list"}

# This is the schema of a record that asks for JSON and gives no schema. Callers test for it with `is`.
ANY_OBJECT = {"type": "object"}

# These fields of a batch call are not supported, and ignoring them would change the answer. Each maps to the values
# that can safely be ignored, and to the advice that the error gives.
_UNSERVED: dict[str, tuple[tuple[object, ...], str]] = {
    "functions": ((), 'give them as "tools"'),
    "echo": ((), "take it out, and put the prompt before the answer yourself"),
    "suffix": ((), "write it into the prompt, with the model's fill-in-the-middle tokens"),
}


@dataclass(frozen=True)
class BatchCall:
    """The parts of a line of an OpenAI batch file that its answer repeats or depends on."""

    url: str = ""
    model: object = None
    choices: int = 1


@dataclass(frozen=True, slots=True)
class Cells:
    """A row's cells for --template. The prompt is made when it is needed, so that no row holds the template."""

    template: Template
    texts: tuple[str, ...]

    def prompt(self) -> str:
        return self.template.fill(self.texts)


@dataclass(frozen=True)
class Inputs:
    """The texts of a call to /v1/embeddings."""

    texts: list[Any]
    dimensions: int | None
    is_base64: bool


Content = str | list[int] | Chat | Cells | Inputs | InvalidArgumentError


@dataclass(frozen=True, slots=True)
class Record:
    place: str  # This is how an error names the record, such as "line 3".
    content: Content  # For a bad record, this is the error that says what is wrong.
    ids: Mapping[str, object] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    call: BatchCall | None = None
    # If version 0.2.0 read the record wrongly, this is what it read. Its checkpoints hold the digest of that.
    misread: "Record | None" = None
    later_turns: tuple[str, ...] = ()  # The user says each of these after the model's reply, as in MT-Bench.
    row: Mapping[str, Any] | None = field(default=None, compare=False)  # The record as it is written, if it is kept.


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
    template: makes the prompt from several fields.
    keeps_rows: whether the output repeats each record.
    """

    def __init__(
        self,
        column: str | None,
        option_fields: Collection[str] | None,
        template: Template | None = None,
        keeps_rows: bool = False,
    ) -> None:
        self.column = column
        self.option_fields = option_fields
        self.template = template
        self.keeps_rows = keeps_rows
        self.ignored: set[str] = set()
        self.found_options: set[str] = set()

    def read(self, place: str, value: object, row: Mapping[str, Any] | None = None) -> Record:
        """`row` has a table's cells as they are written. Any other record is its own row."""
        row = row or (value if isinstance(value, dict) else {"prompt": value})
        fields = _by_usual_name(value) if isinstance(value, dict) else {"prompt": value}
        if self.template is not None:
            record = self._fill(place, self.template, row, fields)
        else:
            record = self._read_any_shape(place, fields, self.column if isinstance(value, dict) else None)
        return dataclasses.replace(record, row=row) if self.keeps_rows else record

    def _fill(self, place: str, template: Template, row: Mapping[str, Any], fields: dict[str, Any]) -> Record:
        try:
            cells = tuple(text_of_cell(row[name]) for name in template.columns_among(row))
            return Record(
                place, Cells(template, cells), _ids_in(fields), _options_in(self._option_fields_of(fields, None))
            )
        except InvalidArgumentError as error:
            return Record(place, error, _ids_in(fields))

    def _read_any_shape(self, place: str, fields: dict[str, Any], column: str | None) -> Record:
        """Version 0.2.0 knew no data set's shape, so `misread` is the record as it reads without that knowledge."""
        usual, later_turns = in_usual_shape(fields, column), mt_bench_turns(fields, column)[1:]
        record = self._read(place, dict(usual), column)
        if record.call and record.call.url in (RESPONSES_URL, EMBEDDINGS_URL):
            return dataclasses.replace(
                record, misread=Record(place, InvalidArgumentError(), record.ids, call=BatchCall())
            )
        if usual == fields:
            return record
        old = RecordReader(self.column, self.option_fields)._read(place, fields, column)
        return dataclasses.replace(record, misread=old.misread or old, later_turns=tuple(later_turns))

    def _read(self, place: str, fields: dict[str, Any], column: str | None) -> Record:
        ids = _ids_in(fields)
        call = None
        try:
            if self._is_batch_call(fields):
                call = BatchCall()
                call, fields = _batch_call(fields)
                if call.url == EMBEDDINGS_URL:
                    return Record(place, _inputs_of(fields), ids, call=call)
            elif column is not None:
                fields = _with_prompt_from(column, fields)
            fields = _with_usual_chat(fields)
            is_sharegpt = "conversations" in fields and not fields.keys() & {"prompt", "messages"}
            turns = fields.pop("conversations") if is_sharegpt else None
            system = fields.pop("system", None) if is_sharegpt or fields.get("messages") is not None else None
            given = self._option_fields_of(fields, call)
            options = _options_in(given)
            if is_sharegpt:
                record = Record(place, chat_of(sharegpt_messages(turns, system), options, True), ids, options, call)
            else:
                record = Record(place, content_of(fields, options), ids, options, call)
            whole = _with_nothing_dropped(record, fields if call else given, None if is_sharegpt else system)
            return record if whole == record else dataclasses.replace(whole, misread=record)
        except InvalidArgumentError as error:
            return Record(place, error, ids, call=call)

    def _is_batch_call(self, fields: Mapping[str, Any]) -> bool:
        """True for a line of an OpenAI batch file. A data set may also have "url" and "body", but its body is text."""
        if "body" not in fields or not fields.keys() & {"url", "custom_id"} or fields.keys() & {"prompt", "messages"}:
            return False
        return self.column is None or isinstance(fields["body"], dict)

    def _option_fields_of(self, fields: Mapping[str, Any], call: BatchCall | None) -> dict[str, Any]:
        names = OPTION_TYPES if call is not None or self.option_fields is None else self.option_fields
        used = ("prompt", "messages", *IDS)
        self.ignored.update(name for name in fields if name not in names and name not in used)
        options = {name: value for name, value in fields.items() if name in names}
        self.found_options.update(options)
        return options


def _ids_in(fields: Mapping[str, Any]) -> dict[str, object]:
    others = {name: value for name, value in fields.items() if is_id(name) and isinstance(value, str | int)}
    return {name: fields[name] for name in IDS if name in fields} | others


def _by_usual_name(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Renames the fields with `field_name`. If two get the same name, the field that already had that name wins."""
    usual = {name: value for name, value in fields.items() if field_name(name) == name}
    return {field_name(name): value for name, value in fields.items()} | usual


def _with_prompt_from(column: str, fields: dict[str, Any]) -> dict[str, Any]:
    if field_name(column) not in fields:
        raise InvalidArgumentError(f"it has no field {column!r}, only {', '.join(map(repr, fields))[:200]}")
    value = fields.pop(field_name(column))
    has_turns = isinstance(value, list) and any(isinstance(turn, dict) for turn in value)
    others = {name: other for name, other in fields.items() if name not in ("prompt", "messages")}
    return others | {"conversations" if has_turns else "prompt": value}


def _with_usual_chat(fields: dict[str, Any]) -> dict[str, Any]:
    """Moves a chat from "prompt", where TRL writes it, to "messages", and converts ShareGPT's turns in "messages"."""
    if is_chat(fields.get("prompt")) and fields.get("messages") is None:
        fields = fields | {"prompt": None, "messages": fields["prompt"]}
    turns = fields.get("messages")
    if isinstance(turns, list) and any(isinstance(t, dict) and "from" in t and "role" not in t for t in turns):
        return fields | {"messages": sharegpt_messages(turns, None)}
    return fields


def _with_nothing_dropped(record: Record, request: Mapping[str, Any], system: object) -> Record:
    """Adds the request's system message and schema to the record. An unsupported field makes the record an error."""
    try:
        for name, (harmless, way_out) in _UNSERVED.items():
            if request.get(name) and request[name] not in harmless:
                raise InvalidArgumentError(f"{name} is {str(request[name])[:40]!r}, which is not served: {way_out}")
        if schema := _only_schema(request.get("response_format") or {}, request.get("json_schema")):
            record = dataclasses.replace(record, options={**record.options, "json_schema": schema})
    except InvalidArgumentError as error:
        return dataclasses.replace(record, content=error)
    chat, first = record.content, {"role": "system", "content": system}
    if system and isinstance(chat, Chat) and is_chat(chat.messages) and chat.messages[0] != first:
        return dataclasses.replace(record, content=dataclasses.replace(chat, messages=[first, *chat.messages]))
    return record


def _batch_call(line: Mapping[str, Any]) -> tuple[BatchCall, dict[str, Any]]:
    if not isinstance(line["body"], dict):
        raise InvalidArgumentError('its "body" must be an object')
    body = _by_usual_name(line["body"])
    url = line.get("url", CHAT_URL if "messages" in body else COMPLETION_URL)
    needed = _NEEDED_FIELDS.get(url) if isinstance(url, str) else None
    if needed is None:
        raise InvalidArgumentError(f"its url is {str(url)[:80]!r}, but only {', '.join(_NEEDED_FIELDS)} are served")
    if needed not in body:
        raise InvalidArgumentError(f'a call to {url} needs "{needed}" in its body')
    body = chat_body_of(body) if url == RESPONSES_URL else body
    choices = 1 if (given := body.pop("n", None)) is None else given
    if type(choices) is not int or not 1 <= choices <= MAX_CHOICES:
        raise InvalidArgumentError(f"n must be a whole number from 1 to {MAX_CHOICES}")
    return BatchCall(url, body.pop("model", None), choices), body


def _inputs_of(body: Mapping[str, Any]) -> Inputs:
    given, dimensions, encoding = body["input"], body.get("dimensions"), body.get("encoding_format") or "float"
    is_list = isinstance(given, list) and not all(type(token) is int for token in given)
    if dimensions is not None and (type(dimensions) is not int or dimensions < 1):
        raise InvalidArgumentError(f"dimensions must be a whole number from 1 up, not {str(dimensions)[:40]!r}")
    if encoding not in ("float", "base64"):
        raise InvalidArgumentError(f"encoding_format is {str(encoding)[:40]!r}: use float or base64")
    return Inputs(given if is_list else [given], dimensions, encoding == "base64")


def _options_in(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keywords for `Engine.generate` and `Engine.chat_prompt`. A null leaves an option at its default."""
    options = {name: value for name, value in fields.items() if value is not None}
    for name, value in options.items():
        types = OPTION_TYPES[name]
        if (
            int in types and isinstance(value, float) and value.is_integer()
        ):  # pandas writes 3 as 3.0 if a column has nulls.
            options[name] = int(value)
        elif type(value) not in types:
            wanted = _TYPE_NAMES.get(float if float in types else types[0], "a string")
            raise InvalidArgumentError(f"{name} must be {wanted}, not {str(value)[:40]!r}")
    top_count = options.pop("top_logprobs", 0)
    if isinstance(options.get("logprobs"), bool) and options.pop("logprobs"):
        options["logprobs"] = top_count
    response_format = options.pop("response_format", {})
    if (kind := response_format.get("type", "text")) not in ("text", "json_object", "json_schema"):
        raise InvalidArgumentError(
            f"response_format's type is {str(kind)[:40]!r}: use text, json_object or json_schema"
        )
    if kind != "text":
        options["json_schema"] = _schema_in(response_format) or ANY_OBJECT
    return options


def _schema_in(response_format: Mapping[str, Any]) -> object:
    holder = response_format.get("json_schema")
    return (holder if isinstance(holder, dict) else response_format).get("schema")


def _only_schema(response_format: Mapping[str, Any], json_schema: object) -> object:
    """Returns the schema that either field gives. Raises an error if they differ, or if a schema is misplaced."""
    kind, schema = response_format.get("type", "text"), _schema_in(response_format)
    has_more = any(value for name, value in response_format.items() if name != "type")
    is_in_place = not has_more if kind == "text" else isinstance(schema, dict) or bool(schema)
    if not is_in_place and (has_more or kind == "json_schema"):
        raise InvalidArgumentError(
            "response_format has no schema where one is read: "
            'write {"type": "json_schema", "json_schema": {"schema": ...}}'
        )
    if schema and json_schema and schema != json_schema:
        raise InvalidArgumentError("json_schema and response_format give different schemas: take one out")
    return schema or json_schema
