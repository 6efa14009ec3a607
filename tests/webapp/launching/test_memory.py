from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

import pytest
from django.utils import timezone
from transformers import AutoConfig

from rollouts.errors import CoppiceError
from tests.support.real_shapes import real_config
from tests.webapp.pages.html_forms import fields_of
from trainer.config import RunConfig
from trainer.memory.needs import GIB, Device
from trainer.memory.reading import read_shape
from trainer.memory.report import memory_report
from trainer.preflight.report import Check
from webapp.execution.kinds import model_inspection
from webapp.execution.worker_report import announce
from webapp.jobs.lease import Lease
from webapp.launching.models import ModelInspection, Preflight
from webapp.workers.models import Worker
from webapp.workers.release import release


@pytest.fixture
def llama(tmp_path):
    """Its config, and no weights."""
    real_config("Llama-3.1-8B").save_pretrained(tmp_path / "llama")
    return str(tmp_path / "llama")


@pytest.fixture
def ask(api, routing):
    return lambda config, **body: api.post(
        "memory-plans/", {"environment": routing.pk, "config": config, **body}
    )


def inspect():
    """As a worker would, in this process."""
    for pk in ModelInspection.objects.filter(status="queued").values_list("pk", flat=True):
        try:
            model_inspection.perform(Lease.take(ModelInspection, pk), [])
            release(ModelInspection.objects.get(pk=pk), "succeeded")
        except CoppiceError as error:
            release(ModelInspection.objects.get(pk=pk), "failed", error=str(error))


def worker_with(name, *cards):
    announce(name, ["train"])
    gpus = [
        {"id": f"{name}-{place}", "name": title, "memory_bytes": size * GIB}
        for place, (title, size) in enumerate(cards)
    ]
    Worker.objects.filter(name=name).update(gpus=gpus, has_vllm=False, memory_bytes=64 * GIB)


def test_a_model_is_read_once_and_planned_for_each_kind_of_device(ask, llama):
    config = {"model": llama, "lora": {}}
    assert [ask(config).status_code for _ in range(2)] == [202, 202]
    inspect()
    worker_with("large", ("H100", 80), ("H100", 80))
    worker_with("small", ("L4", 22))
    small, large = ask(config).json()["plans"]
    assert [(each["device_name"], each["fits"]) for each in (small, large)] == [("L4", False), ("H100", True)]
    assert small["remedies"][0]["settings"] == {"gradient_checkpointing": True, "engine.cache_tokens": 16_384}
    (cpu,) = ask({**config, "device": "cpu"}).json()["plans"]
    assert (cpu["available_bytes"], cpu["base_weights"], large["base_weights"]) == (
        64 * GIB,
        "float32",
        "bfloat16",
    )
    (other,) = ask(config, gpu_memory_bytes=48 * GIB, prompt_tokens=8000).json()["plans"]
    assert (other["available_bytes"], other["trace_tokens"], other["fits"]) == (48 * GIB, 8256, False)
    assert ModelInspection.objects.count() == 1
    ModelInspection.objects.update(ended_at=timezone.now() - timedelta(hours=2))
    assert ask(config).status_code == 202


def test_a_teacher_is_counted_and_one_that_cannot_be_used_is_refused_by_name(ask, llama, tmp_path):
    AutoConfig.for_model("t5").save_pretrained(tmp_path / "t5")
    good, bad = (
        {"model": llama, "loss": {"name": "distill", "teacher": each}} for each in (llama, f"{tmp_path}/t5")
    )
    assert ask(bad).status_code == 202
    inspect()
    assert "teacher" in [part["name"] for part in ask(good).json()["plans"][0]["loads"][0]["parts"]]
    refusal = ask(bad)
    assert (
        refusal.status_code == 400 and "config.loss.teacher" in refusal.text and "family t5" in refusal.text
    )


def test_the_form_polls_until_it_has_a_plan(browser, routing, llama):
    worker_with("small", ("<b>L4", 22))
    page = browser.get("/runs/new/")
    assert 'hx-post="/runs/new/memory/"' in page.text
    typed = fields_of(page) | {"config.model": llama, "config.lora": "on"}
    assert "every 2s" in browser.post("/runs/new/memory/", typed).text
    inspect()
    shown = browser.post("/runs/new/memory/", typed).text
    assert "Too large" in shown and "<code>gradient_checkpointing: true</code>" in shown
    assert "every" not in shown and "&lt;b&gt;L4" in shown and "<b>" not in shown
    typed |= {"config.gradient_checkpointing": "true", "config.engine.cache_tokens": "16384"}
    assert "Fits" in browser.post("/runs/new/memory/", typed).text
    assert "<code>steps</code>" in browser.post("/runs/new/memory/", typed | {"config.steps": "-1"}).text


def test_a_preflights_report_shows_the_plan_before_any_measurement(api, browser, routing, llama):
    pk = api.create("preflights/", name="large", environment=routing.pk, config={"model": llama})["id"]
    plan = memory_report(RunConfig(model=llama), read_shape(Path(llama)), Device("cuda", 200 * GIB))
    Preflight.objects.update(
        checks=[asdict(Check("memory", "running", plan["summary"], figures={"plan": plan}))]
    )
    page = browser.get(f"/runs/preflights/{pk}/").text
    assert "<dt>optimizer</dt><dd>59.8 GiB</dd>" in page and "<progress" not in page
