import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from rollouts.errors import InvalidInput
from tests.webapp.pages.html_forms import fields_of
from trainer.config import RunConfig
from webapp.launching.outline import Launch, without_defaults
from webapp.launching.run_files import read_run_file, write_run_file
from webapp.run_files.run_file import load_run_file
from webapp.runs.models import Run

CONFIGS = st.fixed_dictionaries(
    {"model": st.sampled_from(["m", "3e-5", "no", "null", "a: b", "1_000", "é #", "010", "a\x85b"])},
    optional={
        "steps": st.sampled_from([40, 7]),
        "max_minutes": st.just(2.5),
        "lora": st.sampled_from([None, {}, {"rank": 4}]),
        "loss": st.sampled_from(
            [{"name": "dapo"}, {"name": "dapo", "epsilon_high": 0.2}, {"name": "dr_grpo"}]
        ),
        "advantage": st.sampled_from([{"scale": "group"}, {"scale": "none"}]),
        "optimizer": st.sampled_from([{"learning_rate": 1e-6}, {"max_grad_norm": None}]),
        "engine": st.just({"vllm": {"dtype": "float32"}}),
    },
)
LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@settings(max_examples=30)
@given(CONFIGS, st.text(min_size=1, max_size=12))
def test_what_is_written_is_read_back_as_the_same_run(given_config, name):
    assume(name == name.strip())
    config = RunConfig(**given_config)
    launch = Launch(without_defaults(config), name)
    assert read_run_file(write_run_file(launch)) == (launch, [])
    assert RunConfig(**launch.config) == config and launch.config.keys() <= given_config.keys()


def test_a_runs_file_has_only_its_changes_and_the_command_takes_it(browser, api, routing, tmp_path):
    config = {"model": "m", "steps": 40, "loss": {"name": "dapo"}, "optimizer": {"learning_rate": 1e-6}}
    body = {"name": 'a "run"\nof mine', "environment": routing.pk, "config": config}
    run = api.create("runs/", **body)
    response = browser.get(f"/runs/{run['id']}/run.yaml")
    assert response["Content-Disposition"] == 'attachment; filename="a-run-of-mine.yaml"'
    assert (
        response.text
        == api.get(f"runs/{run['id']}/run-file/").text
        == api.post("run-files/write/", body).text
    )
    (tmp_path / "run.yaml").write_bytes(response.content)
    loaded = load_run_file(tmp_path / "run.yaml")
    del config["steps"]
    assert (loaded.environments, loaded.launch["config"]) == ([(routing.pk, 1.0)], config)
    assert api.post("run-files/read/", {"yaml": response.text}).json() == {"launch": body, "notices": []}


def test_the_form_goes_to_yaml_and_back(browser, routing):
    typed = fields_of(browser.get("/runs/new/")) | {"config.seed": "5", "then": "yaml"}
    text = fields_of(browser.post("/runs/new/", typed))["yaml"]
    assert "seed: 5" in text and "steps" not in text and not Run.objects.exists()
    browser.post(
        "/runs/new/", fields_of(browser.post("/runs/new/yaml/", {"yaml": text.replace("seed: 5", "seed: 6")}))
    )
    assert Run.objects.get().config["seed"] == 6


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_uploaded_file_that_defines_its_environment_gives_its_settings(browser, routing, encoding):
    text = "environment: {dataset: rows.csv}\r\nconfig: {model: é, optimizer: {learning_rate: 1e-4}}"
    page = browser.post("/runs/new/yaml/", {"file": SimpleUploadedFile("run.yaml", text.encode(encoding))})
    fields = fields_of(page)
    assert (fields["config.model"], fields["config.optimizer.learning_rate"]) == ("é", "0.0001")
    assert "choose the environment here" in page.text


@pytest.mark.parametrize(
    ("text", "field", "problem"),
    [
        ("config:\n  model: m\n  stepz: 3", "config.stepz", "Line 3: Unknown setting. Did you mean 'steps'?"),
        ("model: m\nsampling:\n  top_p: 0.5", "config.sampling.top_p", "Line 3: Training needs the whole"),
        ("name: a\nconfig:\n  steps: 3", "config.model", "Line 2: This is required."),
        ("config: {model: m}\nenvironment: 999999", "environment", "Line 2: There is no environment 999999."),
        ("config: {model: m}\nenvironments:\n- environment: x", "environments.0.environment", "Line 3"),
        ("config: {model: m}\ncheckpoint: 1", "checkpoint", "Line 2: Only `kind: evaluation`"),
        ("name: a\nname: b", "yaml", "Line 2: 'name' was already set on line 1."),
        ("config:\n\tmodel: m", "yaml", "Line 2"),
        ("config: !!python/name:os.getcwd", "yaml", "Line 1: could not determine a constructor"),
        ("name: !!bool maybe", "yaml", "not valid YAML"),
        ("1: 2", "1", "Line 1"),
        ("- a", "yaml", "is a mapping"),
        ("# nothing", "yaml", "It is empty"),
        (b"\xff\x00\x01", "yaml", "not valid YAML"),
        pytest.param("[" * 2000, "yaml", "nested too deeply", id="nested"),
        pytest.param(LAUGHS, "yaml", "limit of 5,000 values", id="anchors"),
        pytest.param("#" * 200_000, "yaml", "at most 128 KiB", id="large"),
    ],
)
def test_a_problem_names_its_line_or_field(db, text, field, problem):
    with pytest.raises(InvalidInput) as raised:
        read_run_file(text)
    assert problem in raised.value.problems[field]


def test_a_refused_file_is_shown_again_as_text(browser, api, routing):
    text = "config:\n  model: m\n  <b>bold</b>: 1"
    page = browser.post("/runs/new/yaml/", {"yaml": text})
    assert page.status_code == api.post("run-files/read/", {"yaml": text}).status_code == 400
    assert "Line 3" in page.text and "<b>" not in page.text
    assert fields_of(page)["yaml"] == text.replace("\n", "\r\n")
