import pytest

from rollouts.errors import CoppiceError
from rollouts.prompts import template_host
from rollouts.prompts.templates import offered_tools, opening_messages, render, template_columns

OUTPUT, TIME, MEMORY = "limit of 8,000,000 characters", "longer than the limit of", "limit of 1 GiB"
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
ROW = {"text": "a\0\ud800" * 40_000, "options": ["x", "y"]}


@pytest.mark.parametrize(
    ("template", "limit"),
    [
        pytest.param("{{ text }}" * 100, OUTPUT, id="plain"),
        pytest.param(LOOPS.replace("BODY", "{{ text }}"), OUTPUT, id="loops that write"),
        pytest.param(LOOPS.replace("BODY", ""), TIME, id="silent loops"),
        pytest.param("{{ 9 ** (9 ** 9) }}", TIME, id="power"),
        pytest.param("{{ 'x' * 10 ** 10 }}", MEMORY, id="product"),
        pytest.param("{{ 'x' | center(2000000000) }}", MEMORY, id="filter"),
        pytest.param("{{ text.replace('a', text) }}", MEMORY, id="method"),
        pytest.param("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion", id="macro"),
    ],
)
def test_a_template_stops_at_a_limit_and_the_next_one_works(template, limit, monkeypatch):
    if limit == TIME:
        monkeypatch.setattr(template_host, "MAX_CPU_SECONDS", 0.2)
    with pytest.raises(CoppiceError, match=limit):
        render(template, ROW)
    assert render("{{ options | join('/') }} {{ text[:3] }}", ROW) == "x/y a\0\ud800"


@pytest.mark.parametrize("template", ["{{ " + "(" * 5000 + " }}", "{{ a" + ".b" * 5000 + " }}"], ids=len)
def test_a_template_too_deep_to_read_is_refused(template):
    with pytest.raises(ValueError, match="nested too deeply"):
        template_columns(template)


@pytest.mark.parametrize("cell", ["[" * 100_000, '[{"name": "f", "parameters": {"a": NaN}}]'], ids=len)
def test_json_in_a_cell_that_could_not_be_stored_is_only_text(cell):
    assert offered_tools({"tools": cell}) == []
    assert opening_messages(None, {"prompt": cell}) == [{"role": "user", "content": cell}]
