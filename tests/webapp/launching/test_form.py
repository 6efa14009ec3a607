import pytest

from tests.support.records import make_environment
from tests.webapp.pages.html_forms import fields_of
from trainer.config import RunConfig
from webapp.launching.presets import PRESETS
from webapp.runs.models import Run


def launch(client, path="/runs/new/", **settings):
    typed = {f"config.{name.replace('__', '.')}": text for name, text in settings.items()}
    return client.post(path, fields_of(client.get(path)) | typed)


def test_an_untouched_form_launches_the_defaults(browser, routing):
    response = launch(browser)
    run = Run.objects.get()
    assert (response.url, run.name) == (f"/runs/{run.pk}/", "routing 1")
    assert run.config == RunConfig(model="HuggingFaceTB/SmolLM2-135M-Instruct").model_dump(mode="json")


def test_every_setting_has_a_field(browser, routing):
    def names(settings, prefix):
        for key, value in settings.items():
            yield from (
                names(value, f"{prefix}.{key}") if value and isinstance(value, dict) else [f"{prefix}.{key}"]
            )

    expected = set(
        names(RunConfig(model="m", lora={}, mirror={"wandb": {"project": "p"}}).model_dump(), "config")
    )
    assert set(fields_of(browser.get("/runs/new/"))) == expected | {
        "name",
        "environment",
        "weight",
        "priority",
        "seeds",
    }


def test_blank_fields_take_the_defaults_that_depend_on_others(browser, routing):
    typed = {"config.loss.name": "dapo", "config.loss.epsilon_high": "", "config.epochs": "2"}
    defaults = browser.post("/runs/new/defaults/", typed).json()
    assert defaults["config.loss.epsilon_high"] == "0.28"
    assert "config.steps" not in defaults
    browser.post("/runs/new/", {"environment": routing.pk, "config.model": "m", **typed})
    run = Run.objects.get()
    assert (run.config["loss"]["epsilon_high"], run.total_steps) == (0.28, 15)


def test_switches_lists_and_null(browser, routing):
    launch(browser, lora="on", lora__target_modules="q\r\nv\r\n", shuffle="false", eval__every="null")
    config = Run.objects.get().config
    assert config["lora"] == {"rank": 16, "alpha": None, "target_modules": ["q", "v"], "stack": False}
    assert (config["shuffle"], config["eval"]["every"]) == (False, None)


@pytest.mark.parametrize(
    ("setting", "text", "beside", "folds_opened"),
    [
        ("steps", "many", "config.steps", 0),
        ("model", " ", "config.model", 0),
        ("optimizer__learning_rate", "nan", "config.optimizer.learning_rate", 0),
        ("sampling__top_p", "0.9", "config.sampling.top_p", 1),
        ("loss__ratio_cap", "-1", "dppo-config.loss.ratio_cap", 1),
        ("eval__samples", "4", "config.eval.samples", 1),
    ],
)
def test_a_problem_appears_beside_its_field(browser, routing, setting, text, beside, folds_opened):
    response = launch(browser, seed="7", **{setting: text})
    assert response.status_code == 400
    assert f'id="{beside}-problems"' in response.text
    assert response.text.count("<details open>") == folds_opened
    kept = fields_of(response)
    assert (kept["config.seed"], kept[f"config.{setting.replace('__', '.')}"]) == ("7", text)


def test_a_model_or_a_checkpoint_can_be_evaluated(browser, played_run):
    launch(browser, "/runs/new/?kind=evaluation", model="other", eval__tasks="5")
    of_model = Run.objects.latest("id")
    assert (of_model.kind, of_model.config["model"], of_model.config["eval"]["tasks"]) == (
        "evaluation",
        "other",
        5,
    )
    checkpoint = played_run.checkpoints.get()
    launch(browser, f"/runs/new/?checkpoint={checkpoint.pk}")
    of_checkpoint = Run.objects.latest("id")
    assert (of_checkpoint.checkpoint, of_checkpoint.config["model"]) == (checkpoint, "tiny")
    assert browser.get("/runs/new/?checkpoint=junk").status_code == 404


def test_environments_are_mixed_by_weight(browser, routing, owner):
    other = make_environment(owner)
    typed = {"config.model": "m", "environment": routing.pk, "others.2.environment": other.pk}
    refused = browser.post("/runs/new/", typed | {"others.2.weight": "0"})
    assert 'id="others.2.weight-problems"' in refused.text
    page = browser.post("/runs/new/", typed | {"weight": "2.5"}, follow=True).text
    mix = Run.objects.get().environments.values_list("revision__environment", "weight")
    assert list(mix) == [(routing.pk, 2.5), (other.pk, 1)] and "routing (2)" in page


def test_hardware_engine_and_learner_settings_are_submitted(browser, routing):
    typed = {
        "priority": "7",
        "config.device": "cuda",
        "config.placement": "separate",
        "config.collectors": "2",
        "config.learner.processes": "2",
        "config.learner.strategy": "fsdp",
        "config.engine.vllm.urls": "http://a.invalid:8000\r\nhttp://b.invalid:8000",
    }
    browser.post("/runs/new/", fields_of(browser.get("/runs/new/")) | typed)
    run = Run.objects.get()
    assert run.priority == 7 and run.parsed_config() == RunConfig(
        model=run.config["model"],
        device="cuda",
        placement="separate",
        collectors=2,
        learner={"processes": 2, "strategy": "fsdp"},
        engine={"vllm": {"urls": ["http://a.invalid:8000", "http://b.invalid:8000"]}},
    )


@pytest.mark.parametrize(
    ("setting", "text"),
    [("collectors", "3"), ("learner__strategy", "fsdp"), ("engine__vllm__memory_share", "2")],
)
def test_a_problem_with_placement_opens_its_fold(browser, routing, setting, text):
    page = launch(browser, **{setting: text}).text
    assert (
        page.count(f'id="config.{setting.replace("__", ".")}-problems"') == page.count("<details open>") == 1
    )


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_launches_the_same_from_the_form_and_the_api(browser, api, routing, owner, name):
    make_environment(owner)  # The newest would be chosen otherwise.
    launch(browser, f"/runs/new/?preset={name}&environment={routing.pk}")
    (preset,) = (each for each in api.results("presets/") if each["name"] == name)
    by_api = api.create("runs/", name="same", environment=routing.pk, config=preset["config"])
    by_form = Run.objects.earliest("id")
    assert by_form.config == by_api["config"] == RunConfig(**PRESETS[name].config).model_dump(mode="json")
    assert by_form.first.revision.environment == routing


def test_a_clone_launches_the_same_run_and_shows_what_its_folds_hide(browser, api, routing, owner):
    config = {"model": "m", "epochs": 2, "lora": {}, "loss": {"name": "dr_grpo"}, "eval": {"every": None}}
    mix = [{"environment": routing.pk, "weight": 0.5}, {"environment": make_environment(owner).pk}]
    first = api.create("runs/", name="first", environments=mix, config=config, priority=-3)
    page = browser.get(f"/runs/new/?clone={first['id']}")
    assert "<code>name: dr_grpo</code>" in page.text and "<code>every: null</code>" in page.text
    browser.post("/runs/new/", fields_of(page))
    by_form = api.get(f"runs/{Run.objects.latest('id').pk}/").json()
    by_api = api.create("runs/", **api.get(f"runs/{first['id']}/clone/").json())
    for copy in (by_form, by_api):
        assert copy["name"] == "first (copy)"
        assert all(copy[key] == first[key] for key in ("config", "environments", "priority"))


def test_a_clone_of_an_evaluation_keeps_its_checkpoint(browser, played_run):
    path = f"/runs/new/?checkpoint={played_run.checkpoints.get().pk}"
    launch(browser, path, eval__tasks="5")
    first = Run.objects.latest("id")
    page = browser.get(f"/runs/new/?clone={first.pk}")
    assert f'action="{path}"' in page.text
    browser.post(path, fields_of(page))
    copy = Run.objects.latest("id")
    assert copy != first and (copy.config, copy.checkpoint) == (first.config, first.checkpoint)


@pytest.mark.parametrize("query", ["clone=junk", "clone=999999", "preset=none", "preflight=0"])
def test_what_does_not_exist_cannot_fill_the_form(browser, routing, query):
    assert browser.get(f"/runs/new/?{query}").status_code == 404
