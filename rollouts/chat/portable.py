"""A run's chat format as one Jinja template, so that other programs render the prompts that were trained on.

It keeps to the plainest Jinja, since llama.cpp has an interpreter of its own.
"""

import json
import re
from dataclasses import replace
from typing import Any

from rollouts.chat.fallback import Fallbacks
from rollouts.chat.format import ChatFormat
from rollouts.chat.spelling import GUIDE, RESULT_TAGS, Spelling
from rollouts.errors import CoppiceError

_NO_FALLBACKS = Fallbacks(None, (), (), False, False, False)

# In these, $name stands for a literal.
_SPELL_OUT = r"""
{%- set spelt = namespace(used=false, turns=[], role='', text='', given='') %}
{%- for turn in messages %}
  {%- if turn['role'] == 'tool' or 'tool_calls' in turn %}{%- set spelt.used = true %}{%- endif %}
{%- endfor %}
{%- if tools or spelt.used %}
  {%- for turn in messages %}
    {%- set spelt.text = '' %}
    {%- if turn['content'] is string %}
      {%- set spelt.text = turn['content'] %}
    {%- elif turn['content'] %}
      {%- for part in turn['content'] %}
        {%- set spelt.text = spelt.text + ('' if loop.first else '\n') + part['text'] %}
      {%- endfor %}
    {%- endif %}
    {%- if turn['role'] == 'tool' and $results_as_user %}
      {%- set spelt.text = $before_result + spelt.text + $after_result %}
      {%- if spelt.role == 'tool' %}
        {%- set spelt.text = spelt.turns[-1]['content'] + '\n' + spelt.text %}
        {%- set spelt.turns = spelt.turns[:-1] %}
      {%- endif %}
      {%- set spelt.turns = spelt.turns + [{'role': 'user', 'content': spelt.text}] %}
    {%- else %}
      {%- if turn['tool_calls'] %}
        {%- set spelt.text = spelt.text + ($after_prose if spelt.text else '') + $before_calls %}
        {%- for asked in turn['tool_calls'] %}
          {%- set called = asked['function'] if 'function' in asked else asked %}
          {%- set given = called['arguments'] if 'arguments' in called else {} %}
          {%- set spelt.given = given | tojson %}
          {%- if $keywords and given is mapping %}
            {%- set spelt.given = '' %}
            {%- for key, value in given.items() %}
              {%- set spelt.given = spelt.given + ('' if loop.first else ', ') + key + '=' + (value | tojson) %}
            {%- endfor %}
          {%- endif %}
          {%- set quoted = called['name'] | tojson %}
          {%- set spelt.text = spelt.text + ('' if loop.first else $between_calls) + $before_name + quoted[1:-1] %}
          {%- set spelt.text = spelt.text + $before_arguments + spelt.given + $after_arguments %}
        {%- endfor %}
        {%- set spelt.text = spelt.text + $after_calls %}
      {%- endif %}
      {%- set spelt.turns = spelt.turns + [{'role': turn['role'], 'content': spelt.text}] %}
    {%- endif %}
    {%- set spelt.role = turn['role'] %}
  {%- endfor %}
  {%- if tools and $listing != 'template' %}
    {%- set spelt.given = '' %}
    {%- for offered in tools %}
      {%- set listed = offered['function'] if 'function' in offered else offered %}
      {%- set spelt.given = spelt.given + ('' if loop.first else $between_tools) + (listed | tojson) %}
    {%- endfor %}
    {%- set spelt.text = '' %}
    {%- if spelt.turns[0]['role'] == 'system' %}
      {%- set spelt.text = spelt.turns[0]['content'] + ('\n\n' if $listing == 'guide' else '') %}
      {%- set spelt.turns = spelt.turns[1:] %}
    {%- endif %}
    {%- if $listing == 'guide' %}
      {%- set spelt.text = spelt.text + $before_tools + spelt.given + $after_tools %}
      {%- set spelt.turns = [{'role': 'system', 'content': spelt.text}] + spelt.turns %}
    {%- else %}
      {%- set spelt.given = '[' + spelt.given + ']' %}
      {%- set spelt.turns = [{'role': 'system', 'content': spelt.text, 'tools': spelt.given}] + spelt.turns %}
    {%- endif %}
    {%- set tools = none %}
  {%- endif %}
  {%- set messages = spelt.turns %}
{%- endif %}
"""
_RECAST = r"""
{%- set recast = namespace(turns=[], turn=none, now=false, before=false, called=false) %}
{%- for turn in messages %}
  {%- if turn['role'] == 'tool' %}
    {%- set recast.now = $recasts_stray_results and not recast.called %}
  {%- else %}
    {%- set recast.now = turn['role'] in ($first_roles if loop.first else $late_roles) %}
    {%- set recast.called = true if turn['tool_calls'] else false %}
  {%- endif %}
  {%- set recast.turn = turn %}
  {%- if recast.now %}
    {%- set recast.turn = {'role': 'user', 'content': turn['content'] if turn['content'] else ''} %}
  {%- elif $fills_empty_replies and turn['role'] == 'assistant' and not (recast.called or turn['content']) %}
    {%- set recast.turn = {'role': 'assistant', 'content': ' '} %}
    {%- if turn['reasoning_content'] %}
      {%- set recast.turn = {'role': 'assistant', 'content': ' ', 'reasoning_content': turn['reasoning_content']} %}
    {%- endif %}
  {%- endif %}
  {%- if ($joins_users or recast.now or recast.before) and not loop.first %}
    {%- set last = recast.turns[-1] %}
    {%- if last['role'] == 'user' and recast.turn['role'] == 'user' %}
      {%- if last['content'] is string and recast.turn['content'] is string %}
        {%- set recast.turn = {'role': 'user', 'content': last['content'] + '\n\n' + recast.turn['content']} %}
        {%- set recast.turns = recast.turns[:-1] %}
      {%- endif %}
    {%- endif %}
  {%- endif %}
  {%- set recast.turns = recast.turns + [recast.turn] %}
  {%- set recast.before = recast.now %}
{%- endfor %}
{%- set messages = recast.turns %}
"""
# Around those two, which rearrange only strings, an image is a mark in its message's text.
_MARK_IMAGES = r"""
{%- set marked = namespace(turns=[], text='', seen=false) %}
{%- for turn in messages %}
  {%- set marked.text = '' %}
  {%- set marked.seen = false %}
  {%- if turn['content'] and turn['content'] is not string %}
    {%- for part in turn['content'] %}
      {%- set marked.seen = marked.seen or part['type'] != 'text' %}
      {%- set marked.text = marked.text + (part['text'] if part['type'] == 'text' else $mark) %}
    {%- endfor %}
  {%- endif %}
  {%- set marked.turns = marked.turns + [{'role': turn['role'], 'content': marked.text} if marked.seen else turn] %}
{%- endfor %}
{%- set messages = marked.turns %}
"""
_IN_PARTS = r"""
{%- set parted = namespace(turns=[], turn=none, parts=[]) %}
{%- for turn in messages %}
  {%- set parted.turn = turn %}
  {%- if turn['content'] is string and $mark in turn['content'] and turn['role'] in $text_roles %}
    {%- set parted.turn = {'role': turn['role'], 'content': turn['content'].replace($mark, $inline)} %}
  {%- endif %}
  {%- if parted.turn['content'] is string and ($needs_parts or $mark in parted.turn['content']) %}
    {%- set parted.parts = [] %}
    {%- for text in parted.turn['content'].split($mark) %}
      {%- set parted.parts = parted.parts + ([] if loop.first else [{'type': 'image'}]) %}
      {%- set parted.parts = parted.parts + ([{'type': 'text', 'text': text}] if text or loop.length == 1 else []) %}
    {%- endfor %}
    {%- set parted.turn = {'role': turn['role'], 'content': parted.parts} %}
    {%- if turn['tool_calls'] %}
      {%- set parted.turn = {'role': turn['role'], 'content': parted.parts, 'tool_calls': turn['tool_calls']} %}
    {%- endif %}
  {%- endif %}
  {%- set parted.turns = parted.turns + [parted.turn] %}
{%- endfor %}
{%- set messages = parted.turns %}
"""
_MARK = "\ue000image\ue001"


def portable_template(chat: ChatFormat) -> str:
    """The run's template, after a preamble that sets its variables' defaults and applies its fallbacks."""
    fallbacks, rewriting = chat.fallbacks, []
    preamble = [
        f"{{%- if {name} is not defined %}}{{%- set {name} = {_literal(value)} %}}{{%- endif %}}\n"
        for name, value in chat.template.kwargs.items()
    ]
    if fallbacks.spelling:
        rewriting.append(_filled(_SPELL_OUT, _parts_of(fallbacks.spelling)))
        if fallbacks.spelling.results_as_user:
            fallbacks = replace(fallbacks, recasts_stray_results=False)
    # Most templates know no `developer` role. That alone is no cause to ship another template than the model's.
    needless = (
        [_NO_FALLBACKS]
        if preamble or rewriting
        else [_NO_FALLBACKS, replace(_NO_FALLBACKS, late_roles=("developer",))]
    )
    if replace(fallbacks, spelling=None) not in needless:
        rewriting.append(_filled(_RECAST, vars(fallbacks)))
    return "".join([*preamble, *_with_images(chat, rewriting), chat.template.source])


def _with_images(chat: ChatFormat, rewriting: list[str]) -> list[str]:
    values = {"mark": _MARK, "needs_parts": chat.template.needs_parts, "inline": "", "text_roles": []}
    try:
        values["inline"] = chat.images.processor.inline
    except CoppiceError:  # The model takes only text, or its folder has no processor.
        return [*rewriting, _filled(_IN_PARTS, values)] if chat.template.needs_parts else rewriting
    text_roles = [
        role for role in ("system", "user", "assistant", "tool") if not chat.images.shows_parts(role)
    ]
    if not (rewriting or chat.template.needs_parts or {"user", "tool"}.intersection(text_roles)):
        return []
    return [
        _filled(_MARK_IMAGES, values),
        *rewriting,
        _filled(_IN_PARTS, values | {"text_roles": text_roles}),
    ]


def _parts_of(spelling: Spelling) -> dict[str, Any]:
    names = "before_name before_arguments after_arguments before_calls between_calls after_calls"
    return {
        **vars(spelling),
        **dict(zip(names.split(), spelling.call + spelling.calls, strict=True)),
        "before_result": RESULT_TAGS[0],
        "after_result": RESULT_TAGS[1],
        "before_tools": GUIDE[0],
        "between_tools": "\n" if spelling.listing == "guide" else ", ",
        "after_tools": GUIDE[1] + spelling.example,
    }


def _filled(jinja: str, values: dict[str, Any]) -> str:
    return re.sub(r"\$(\w+)", lambda name: _literal(values[name[1]]), jinja.lstrip())


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
