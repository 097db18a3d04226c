"""Refuses a JSON file in which a field with an option's name may well be the user's data."""

from collections.abc import Mapping

from .._engine.prompts import HIGHEST_USUAL_TEMPERATURE
from .._errors import InvalidArgumentError
from .prompt_file import PromptFile

# These options are also everyday words. A field with any other option's name can only mean that option.
_EVERYDAY_WORDS = ("temperature", "seed", "stop")

# A request to OpenAI's API or to llama-server may have these fields, so they are no sign that a record holds data.
_REQUEST_FIELDS = {
    *("model", "n", "best_of", "stream", "stream_options", "echo", "suffix", "user", "metadata", "store"),
    *("service_tier", "reasoning_effort", "functions", "function_call"),
    *("cache_prompt", "prompt_cache_key", "priority", "lora"),
}


def refuse_doubtful_options(name: str, prompts: PromptFile, flags: Mapping[str, object]) -> None:
    """Raises an error that asks for --option-columns, if a field such as "temperature" may be data.

    flags: the command line's value for each such option, or None if it was not given.
    """
    requests = [r for r in prompts.records if r.call is None and not isinstance(r.content, Exception)]
    data_fields = sorted(prompts.ignored_fields - _REQUEST_FIELDS)
    for option in _EVERYDAY_WORDS:
        values = [record.options[option] for record in requests if option in record.options]
        flag = flags.get(option)
        unusual = [value for value in values if option == "temperature" and not 0 <= value <= HIGHEST_USUAL_TEMPERATURE]
        if values and data_fields:
            doubt = f"the records also hold data, such as {data_fields[0][:40]!r}"
        elif flag is not None and len(values) == len(requests) and any(value != flag for value in values):
            doubt = f"it would override --{option} {flag} in every record"
        elif unusual:
            doubt = f"{unusual[0]} is not from 0 to {HIGHEST_USUAL_TEMPERATURE}"
        else:
            continue
        with_it, without_it = sorted(prompts.option_fields), sorted(prompts.option_fields - {option})
        raise InvalidArgumentError(
            f"{name}: the field {option!r} may be data and not the option, since {doubt}: "
            f"add --option-columns {','.join(without_it) or 'none'} if it is data, "
            f"or --option-columns {','.join(with_it)} if it is the option"
        )
