import re

from tests.support.records import AWKWARD
from trainer.config.changes import Effect
from webapp.execution.postgres.rollback import supersede_after
from webapp.runs.models import Change, Evaluation, Export, Run, Step


def evaluate(run, rewards, attempt=1):
    for step, reward in rewards.items():
        metrics = {"components": {"v1.2": reward}}
        Evaluation.objects.create(
            run=run, attempt=attempt, step=step, tasks=1, reward_mean=reward, metrics=metrics
        )
    Run.objects.filter(pk=run.pk).update(step=max(rewards))


def test_any_setting_or_metric_is_a_column_a_sort_and_a_filter(api, browser, environment):
    for name, rate, rewards in (
        ("a", 1e-5, {0: 0.1, 2: 0.9, 4: 0.2}),
        ("b", 3e-4, {2: 0.5}),
        ("c", 2e-5, None),
    ):
        config = {
            "model": "m",
            "optimizer": {"learning_rate": rate},
            "lora": {"rank": 4} if name == "b" else None,
        }
        run = Run.objects.get(pk=api.create("runs/", name=name, environment=environment, config=config)["id"])
        if rewards:
            evaluate(run, rewards)
            Step.objects.create(run=run, attempt=1, step=2, metrics={"entropy": rate * 1e4})
    # Postgres's JSON types would refuse this.
    Run.objects.filter(pk=run.pk).update(config=run.config | {"chat_template": AWKWARD})

    def names(**query):
        return "".join(each.name for each in browser.get("/", query).context["page"])

    sorts = {"": "cba", "-best": "abc", "best": "bac", "-held_out": "bac", "name": "abc", "-entropy": "bac"}
    sorts |= {"config.optimizer.learning_rate": "acb", "-eval.components.v1.2": "bac", "lora": "bca"}
    assert {sort: names(sort=sort) for sort in sorts} == sorts
    filters = {
        "best>0.6": "a",
        "optimizer.learning_rate <= 2e-5": "ca",
        "lora.rank = 4": "b",
        "lora=null": "ca",
    }
    filters |= {
        "name != B": "ca",
        "chat_template ~ script": "c",
        "created > 2020-01-01": "cba",
        "best > x": "",
    }
    filters |= {"deterministic = false": "cba", "eval.reward_mean<0.3": "a"}
    assert {where: names(where=where) for where in filters} == filters
    assert names(where=["best>0", "entropy>1"]) == "b"

    page = browser.get("/", {"column": ["optimizer.learning_rate", "metrics.entropy", "chat_template"]})
    assert [run.cells[:2] for run in page.context["page"]][1:] == [["0.0003", "3.000"], ["1e-05", "0.100"]]
    assert "<script>alert" not in page.text
    assert "column=config.lora.rank" in re.search('href="([^"]*)">. Settings that differ', page.text)[1]
    page = browser.get(
        "/", {"column": ["optimizer.learning_rte", "\0"], "where": "best", "sort": "config.\0"}
    )
    assert "Did you mean &#x27;config.optimizer.learning_rate" in page.text and "is left out" in page.text


def test_best_and_last_follow_rollbacks_and_changed_rewards(api, run):
    def results():
        records = api.get(f"runs/{run.pk}/").json(), api.results("runs/")[0]
        records += (api.post(f"runs/{run.pk}/priority/", {"priority": 1}).json(),)
        names = [f"{which}_held_out_{what}" for which in ("best", "last") for what in ("reward", "step")]
        (agreed,) = {tuple(record[name] for name in names) for record in records}
        return agreed

    assert results() == (None,) * 4
    evaluate(run, {0: 0.1, 2: 0.6, 4: 0.9, 6: 0.3, 8: None})
    assert results() == (0.9, 4, 0.3, 6)
    supersede_after(Run.objects.get(), 2, reuse=True)
    assert results() == (0.6, 2, 0.6, 2)
    Change.objects.create(run=run, attempt=2, step=2, effect=Effect.SCORING)
    evaluate(run, {4: 0.4, 6: 0.2}, attempt=2)
    assert results() == (0.4, 4, 0.2, 6)


def test_an_export_that_waits_for_a_slot_is_in_the_queue(browser, checkpoint):
    Run.objects.update(status="succeeded")
    Export.objects.create(checkpoint=checkpoint, format="merged", phase="Waiting for a CPU slot")
    queue = browser.get("/workers/").text.partition("<h2>Queue</h2>")[2]
    assert all(text in queue for text in ("Export: ", "A run", "Waiting for a CPU slot"))
