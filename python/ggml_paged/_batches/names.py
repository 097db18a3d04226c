"""The names of the fields that a record may have."""

from .._tables.template import plain_name

IDS = ("id", "custom_id")

# These are the options that a record may set, with their types in JSON. A record must not be able to name a file.
_NUMBER = (int, float)
OPTION_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("max_tokens", "min_tokens", "seed", "top_k", "prompt_logprobs", "top_logprobs"), (int,)),
    **dict.fromkeys(("temperature", "top_p", "min_p", "typical_p"), _NUMBER),
    **dict.fromkeys(("repeat_penalty", "frequency_penalty", "presence_penalty"), _NUMBER),
    **dict.fromkeys(("ignore_eos", "add_generation_prompt", "continue_final_message", "parallel_tool_calls"), (bool,)),
    **dict.fromkeys(("logit_bias", "json_schema", "response_format", "chat_template_kwargs"), (dict,)),
    **dict.fromkeys(("stop_token_ids", "tools"), (list,)),
    **dict.fromkeys(("grammar", "regex", "cache_salt"), (str,)),
    "logprobs": (int, bool),
    "stop": (str, list),
    "tool_choice": (str, dict),
}
_SYNONYMS = dict.fromkeys(("max_completion_tokens", "max_new_tokens", "n_predict"), "max_tokens")
_SYNONYMS["repetition_penalty"] = "repeat_penalty"

# A record with one of these fields is a request. A file whose prompts are in any other field is a data set.
PROMPT_FIELDS = ("prompt", "messages", "conversations")

# A field or column of one of these names holds the prompts only if there is no other candidate.
OTHER_PROMPT_NAMES = ("prompts", "text", "input", "question", "instruction", "query", "content")


def field_name(name: str) -> str:
    """Returns the usual spelling of a field's or a column's name, so that "Max Tokens" gives "max_tokens"."""
    plain = plain_name(name)
    return _SYNONYMS.get(plain, plain)


def is_id(name: str) -> bool:
    """True for a field that an answer repeats, such as HumanEval's "task_id"."""
    return name in ("id", "idx", "uid", "uuid") or name.endswith("_id")
