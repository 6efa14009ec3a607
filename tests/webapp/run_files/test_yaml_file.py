import pytest

from rollouts.errors import CoppiceError
from tests.webapp.launching.test_run_files import LAUGHS
from webapp.run_files.yaml_file import read_yaml


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        pytest.param(LAUGHS, "limit of 1,000,000 values", id="anchors"),
        ("a: &a [*a]", "an anchor holds itself"),
        ("a: !!bool maybe", "not valid YAML"),
        ("a: !!timestamp soon", "not valid YAML"),
    ],
)
def test_yaml_that_cannot_be_built_is_refused(tmp_path, text, problem):
    (path := tmp_path / "run.yaml").write_text(text)
    with pytest.raises(CoppiceError, match=problem):
        read_yaml(path)
