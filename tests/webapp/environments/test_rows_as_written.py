"""From a file, through the database, to what a model's template and a reward are given."""

import copy
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from asgiref.sync import async_to_sync

from rollouts.environment import EnvironmentSpec
from rollouts.errors import InvalidInput
from rollouts.prompts.tasks import Tasks
from rollouts.prompts.templates import offered_tools
from rollouts.schema import parse
from tests.support.scripted import TOKENIZER, play, scripted_sampler

LISTS_TOOLS = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


WEATHER = tool("weather", zone={"type": "string"}, at={"type": "integer", "minimum": 0})
SEND = tool("send", to={"type": "string", "description": "Who."}, body={"type": "string"})
TOOL_ROWS = [{"prompt": "Rain?", "tools": [WEATHER]}, {"prompt": "Write.", "tools": [SEND]}]


def as_lines(rows):
    return "\n".join(map(json.dumps, rows)).encode()


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def test_a_column_that_is_null_at_first_and_text_later(api):
    """Past the 10 MiB from which readers that guess a column's type have made up their mind."""
    rows = [{"text": f"{index} " + "word " * 400, "hint": None} for index in range(6000)]
    rows += [{"text": "late", "hint": "007"}, {"text": "later", "hint": {"z": 1, "a": 2.0}}]
    dataset = api.upload(as_lines(rows), "rows.jsonl").json()["id"]
    read, path = [], f"datasets/{dataset}/rows/?page_size=1000"
    while path:
        page = api.get(path).json()
        read, path = read + [each["data"] for each in page["results"]], page["next"]
    assert as_lines(read) == as_lines(rows)


@pytest.mark.parametrize("template", [LISTS_TOOLS, TOKENIZER.chat_template], ids=["native", "spelled out"])
@pytest.mark.parametrize(
    "content",
    [
        as_lines(TOOL_ROWS),
        as_parquet(TOOL_ROWS),
        as_parquet([{**row, "tools": json.dumps(row["tools"])} for row in TOOL_ROWS]),
    ],
    ids=["jsonl", "parquet", "json text"],
)
def test_each_rows_tools_reach_the_template_unchanged(api, content, template):
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.chat_template = template
    rows = api.results(f"datasets/{api.upload(content, 'rows').json()['id']}/rows/")
    for row, schema in zip(rows, [WEATHER, SEND], strict=True):
        sampler = scripted_sampler(["Done."], tokenizer)
        (rollout,) = async_to_sync(play)(["Done."], row=row["data"], prompt=None, sampler=sampler)
        shown = schema if template == LISTS_TOOLS else schema["function"]
        assert json.dumps(shown) + "\n" in tokenizer.decode(rollout.calls[0].prompt_ids)


@pytest.mark.parametrize("tools", ["hammer", ["hammer"], [{"name": "hammer"}], "[", 3, None])
def test_a_tools_column_without_schemas_is_only_data(tools):
    assert offered_tools({"tools": tools}) == []


def test_a_header_in_another_case_serves_and_stays_hidden():
    rewards = [{"kind": "exact_match", "column": "label"}]
    spec = parse(EnvironmentSpec, {"rewards": rewards, "hidden_columns": ["Label"]})
    spec.check_columns(["Prompt", "LABEL"], "tasks")
    tasks = Tasks("tasks", [{"Prompt": "Hi", "LABEL": "pin"}], spec)
    assert tasks[0].messages == [{"role": "user", "content": "Hi"}]
    assert tasks.whole_row(0)["label"] == "pin" and "pin" not in tasks[0].row.values()
    with pytest.raises(InvalidInput, match="no column 'label'"):
        spec.check_columns(["prompt", "LABEL", "Label"], "tasks")
