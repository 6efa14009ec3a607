import pytest

from rollouts.environment import EnvironmentSpec
from rollouts.errors import CoppiceError
from rollouts.prompts.tasks import Tasks
from rollouts.schema import parse


def checked(value, name):
    spec = parse(EnvironmentSpec, {"provider": {"kind": "external"}, "hidden_columns": [name]})
    spec.check_columns(["a", "q"], "rows")
    (tasks := Tasks("rows", [{"a": value, "q": 1}], spec)).check()
    return tasks


@pytest.mark.parametrize(
    ("value", "name", "shown"),
    [
        ({"b": 7, "c": 2}, "a.b", {"c": 2}),
        ('{"b": 7, "c": 2}', "a.b", '{"c": 2}'),
        ([{"b": 7}, 2], "a.0.b", [{}, 2]),
        ([7, 2], "a.0", [None, 2]),
    ],
)
def test_a_nested_value_is_hidden_from_the_agent_alone(value, name, shown):
    task = checked(value, name)[0]
    assert (task.row, task.row | task.hidden) == ({"a": shown, "q": 1}, {"a": value, "q": 1})


def test_a_misspelt_one_would_hide_nothing_and_is_refused():
    with pytest.raises(CoppiceError, match="No row of dataset 'rows' has a value at"):
        checked({"answer": 7}, "a.anwser")
