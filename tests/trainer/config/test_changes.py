"""Which settings a resumed run may change."""

import pytest

from rollouts.errors import InvalidInput
from rollouts.schema import parse, settings_within
from trainer.config import RunConfig
from trainer.config.changes import CHANGEABLE, FIXED, changed_config, differences, nested
from trainer.config.sections import OptimizerConfig


def names_in(schema, prefix=""):
    for key, field in schema.model_fields.items():
        yield prefix + key
        for section in settings_within(field.annotation):
            yield from names_in(section, f"{prefix}{key}.")


def config(**settings):
    return parse(RunConfig, {"model": "m", **settings})


def refusals(before, changes):
    with pytest.raises(InvalidInput) as refused:
        changed_config(before, changes)
    return refused.value.problems


def test_every_decision_is_of_a_setting_that_exists():
    assert {*CHANGEABLE, *FIXED} <= set(names_in(RunConfig))
    assert not CHANGEABLE.keys() & FIXED.keys()


def test_a_setting_that_nobody_has_decided_is_refused_even_among_those_that_can_change():
    class LaterOptimizer(OptimizerConfig):
        nesterov: bool = False

    class LaterConfig(RunConfig):
        optimizer: LaterOptimizer = LaterOptimizer()
        curriculum: int = 0

    changes = {"curriculum": 1, "optimizer": {"nesterov": True, "learning_rate": 0.5}}
    assert refusals(LaterConfig(model="m"), changes).keys() == {
        "config.curriculum",
        "config.optimizer.nesterov",
    }


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("model", "n", "KL reference"),
        ("seed", 1, "place in the data"),
        ("lora.rank", 8, "which weights"),
        ("lora", None, "which weights"),
        ("optimizer.beta2", 0.95, "moments"),
        ("loss.name", "grpo", "objective"),
        ("chat_template_kwargs", {"enable_thinking": False}, "prompts"),
        ("eval.tasks", 3, "compared"),
    ],
)
def test_a_refusal_names_the_setting_and_its_reason(name, value, reason):
    [(field, problem)] = refusals(config(lora={"rank": 4}), nested({name: value})).items()
    assert field == f"config.{name}" and reason in problem


def test_changes_are_merged_key_by_key_and_what_is_the_same_is_no_change():
    before = config(seed=3, optimizer={"weight_decay": 0.1}, loss={"name": "dapo"})
    changes = {"seed": 3, "optimizer": {"learning_rate": 1e-3}, "loss": {"kl_beta": 0.2}, "epochs": 2}
    assert differences(before, changed_config(before, changes)) == {
        "steps": {"old": 40, "new": None},
        "epochs": {"old": None, "new": 2},
        "optimizer.learning_rate": {"old": 3e-5, "new": 1e-3},
        "loss.kl_beta": {"old": 0, "new": 0.2},
    }
    assert changed_config(before, before.model_dump(mode="json")) == before


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ([], "config"),
        ({"stepz": 1}, "config.stepz"),
        ({"loss": 3}, "config.loss"),
        ({"steps": 0}, "config.steps"),
    ],
)
def test_bad_input_is_named(changes, field):
    assert list(refusals(config(), changes)) == [field]
