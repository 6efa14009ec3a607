"""What a user may give as a chat template, its variables and a processor's options. Checking them evaluates nothing."""

import json
import re
from typing import Annotated, Any

import jinja2
from pydantic import AfterValidator, Field

from rollouts.chat.json_values import read_json

MAX_CHAT_TEMPLATE_CHARACTERS = 200_000
MAX_KWARGS_CHARACTERS = 20_000
_ARGUMENTS = """self conversation conversations messages tools documents chat_template add_generation_prompt
    continue_final_message tokenize sanitize_control_tokens padding truncation max_length return_tensors
    return_dict return_assistant_tokens_mask tokenizer_kwargs kwargs"""
_PROVIDED = """bos_token eos_token unk_token sep_token pad_token cls_token mask_token raise_exception
    strftime_now true false none True False None"""
_jinja = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
RESERVED_NAMES = frozenset({*_ARGUMENTS.split(), *_PROVIDED.split(), *_jinja.globals})
# transformers' own tag, which marks the assistant's text.
_GENERATION = re.compile(r"(\{%[-+]?\s*(?:end)?)generation\b")


def _is_chat_template(template: str) -> str:
    try:
        _jinja.parse(_GENERATION.sub(r"\1with", template))
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"The template is not valid: line {error.lineno}: {error.message}") from None
    except RecursionError:
        raise ValueError("The template is nested too deeply.") from None
    if "messages" not in template:
        raise ValueError("It never reads `messages`. Give the template's Jinja text, not a name or a path.")
    return template


def _are_variables(kwargs: dict[str, Any]) -> dict[str, Any]:
    for name in kwargs:
        if name in RESERVED_NAMES:
            raise ValueError(f"'{name}' belongs to apply_chat_template itself, so it cannot be set here.")
        if not (name.isascii() and name.isidentifier()):
            raise ValueError(f"'{name}' cannot be the name of a variable in a template.")
    return kwargs


def _is_json(kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        read_json(text := json.dumps(kwargs))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"Its values must be JSON: {error}.") from None
    if len(text) > MAX_KWARGS_CHARACTERS:
        raise ValueError(f"As JSON it may have at most {MAX_KWARGS_CHARACTERS:,} characters.")
    if re.search(r"(?<!\\)(\\\\)*\\u0000", text):
        raise ValueError("Its text cannot hold a null character.")
    return kwargs


ChatTemplate = Annotated[
    str,
    Field(max_length=MAX_CHAT_TEMPLATE_CHARACTERS, pattern=r"^[^\x00]*$"),
    AfterValidator(_is_chat_template),
]
TemplateKwargs = Annotated[dict[str, Any], AfterValidator(_are_variables), AfterValidator(_is_json)]
ProcessorKwargs = Annotated[dict[str, Any], AfterValidator(_is_json)]
