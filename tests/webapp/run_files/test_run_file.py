from pathlib import Path

import pytest

from rollouts.errors import CoppiceError
from rollouts.providers.registry import BUILT_IN
from tests.support.instance import CUSTOM_PROVIDER
from webapp.run_files.run_file import load_run_file
from webapp.run_files.yaml_file import read_yaml

EXAMPLES = sorted((Path(__file__).parents[3] / "examples").rglob("*.yaml"))
REWARD = "def reward(completion):\n    return 1.0\n"
VALID = """\
environment:
  dataset: rows.csv
  eval_dataset: 7
  prompt: {user: "{{ text }}"}
  rewards:
    - {kind: python, code_file: reward.py}
config:
  model: weights
  optimizer: {learning_rate: 3e-5}
"""
MIXED = """\
environments:
  - weight: 2
    environment:
      dataset: rows.csv
      provider:
        kind: command
        command: [python, reward.py]
        files: [reward.py]
        verify: {command: [python, check.py], files: {check.py: {file: reward.py}, note: reward.py}}
      secrets: {A: {variable: SHOP_KEY}, B: {file: key.txt}, C: written out}
  - environment: 7
config: {model: m}
"""


@pytest.fixture
def write(tmp_path):
    (tmp_path / "rows.csv").write_text("text\nhello\n")
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "weights").mkdir()

    def write(text):
        (tmp_path / "first.yaml").write_text(text)
        return tmp_path / "first.yaml"

    return write


def test_every_provider_has_a_valid_example():
    # Other YAML files configure an example's server. The package's example is run in tests/e2e, with the package.
    run_files = [path for path in EXAMPLES if "config" in read_yaml(path) and path.parent != CUSTOM_PROVIDER]
    shown = {
        each.spec.get("provider", {}).get("kind", "single_turn")
        for path in run_files
        for each, _ in load_run_file(path).environments
    }
    assert shown == {settings.model_fields["kind"].default for settings in BUILT_IN}


def test_a_mix_with_files_and_secrets_from_beside_the_file(write, tmp_path, monkeypatch):
    (tmp_path / "key.txt").write_text("from a file\n")
    monkeypatch.setenv("SHOP_KEY", "from a variable")
    (agent, weight), second = load_run_file(write(MIXED)).environments
    assert (agent.name, weight, second) == ("first 1", 2, (7, 1))
    assert agent.spec["provider"]["files"] == {"reward.py": REWARD}
    assert agent.spec["provider"]["verify"]["files"] == {"check.py": REWARD, "note": "reward.py"}
    assert agent.secrets == {"A": "from a variable", "B": "from a file", "C": "written out"}
    monkeypatch.delenv("SHOP_KEY")
    with pytest.raises(
        CoppiceError, match=r"environments\.0\.environment\.secrets\.A: .*SHOP_KEY is not set"
    ):
        load_run_file(write(MIXED))


def test_paths_are_relative_to_the_file(write, tmp_path):
    loaded = load_run_file(write(VALID))
    [(environment, _)] = loaded.environments
    assert environment.datasets == {"dataset": tmp_path / "rows.csv", "eval_dataset": 7}
    assert environment.spec["rewards"] == [{"kind": "python", "code": REWARD}]
    assert loaded.launch["config"] == {
        "model": str(tmp_path / "weights"),
        "optimizer": {"learning_rate": 3e-5},
    }
    assert loaded.launch["name"] == environment.name == "first"


def test_an_evaluation_of_a_checkpoint_needs_no_model(write):
    loaded = load_run_file(write("{kind: evaluation, environment: 3, checkpoint: 5}"))
    assert (loaded.environments, loaded.launch["checkpoint"], loaded.launch["config"]) == ([(3, 1)], 5, {})


def test_scalars_mean_what_they_look_like(write):
    values = read_yaml(write("[3e-5, 1_000, .5, no, 2026-01-01, 007, 1:30, true, null]"))
    assert values == [3e-5, 1000, 0.5, "no", "2026-01-01", "007", "1:30", True, None]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  model: weights", "  model: a\n  model: b", "line 9: 'model' was already set on line 8"),
        ("  model: weights", "\tmodel: weights", "line 8"),
        ('"{{ text }}"', "{{ text }}", "line 4: .* Put quotes around a template"),
        ("learning_rate", "learning_rte", "config.optimizer.learning_rte: .*Did you mean 'learning_rate'"),
        ("config:", "confg:", "confg: .*Did you mean 'config'"),
        ("eval_dataset", "eval_datset", "environment.eval_datset: .*Did you mean 'eval_dataset'"),
        ("{{ text }}", "{{ txt }}", "environment.prompt.user: .*no column 'txt'"),
        ("rows.csv", "absent.csv", "environment.dataset: Cannot read .*absent.csv"),
        ("rows.csv", "[1]", "environment.dataset: Give a file's path or a dataset's id"),
        ("reward.py", "absent.py", "environment.rewards.0.code_file: Cannot read"),
        ("code_file: reward.py", "code: 'def reward(:'", "environment.rewards.0.code: .*does not compile"),
        ("kind: python", "kind: python, code: x", "code or code_file, not both"),
        ("  dataset: rows.csv\n", "", "environment.dataset: This is required"),
        ("eval_dataset: 7", "secrets: {KEY: short}", "environment.secrets.KEY: A value needs 8"),
        ("config:", "environments: [{environment: 1}]\nconfig:", "environment or environments, not both"),
        (VALID, "", "should be a mapping"),
    ],
)
def test_a_mistake_is_named(write, old, new, message):
    with pytest.raises(CoppiceError, match=message):
        load_run_file(write(VALID.replace(old, new)))
