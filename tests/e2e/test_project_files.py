"""A project with a database and a package from the index, from `coppice run` to every kind of job."""

import shutil

import pytest

from tests.support.agents import PRELUDE
from tests.support.archives import shop_database, write_tree
from tests.support.instance import ENDED, Instance
from tests.support.waiting import wait_until

PROJECT = {
    "requirements.txt": "sqlglot\n",
    "tasks.csv": "question,gold\n"
    + "".join(f"How many above {n}?,SELECT {n} FROM orders\n" for n in range(6)),
    "shop/__init__.py": """import sqlite3, sqlglot
def count():
    sql = sqlglot.transpile("SELECT count(*) FROM `orders`", read="mysql", write="sqlite")[0]
    return sqlite3.connect("data/shop.db").execute(sql).fetchone()[0]
""",
    "agent.py": f"{PRELUDE}import shop\nassert not os.path.exists('check.py')\nchat(str(shop.count()))",
    "check.py": "import shop\nprint(shop.count())",
    "reward.py": """import shop, sqlglot
def reward(completion, rollout):
    return shop.count() + len(set(completion)) / 100 - 50 * bool(rollout.info.get("exit_code"))
""",
    "run.yaml": """environment:
  dataset: tasks.csv
  prompt: {user: "{{ question }}"}
  hidden_columns: [gold]
  provider:
    kind: command
    command: [python, agent.py]
    files: .
    verify: {command: [python, check.py], files: [check.py], score: last_line}
  rewards: [{kind: python, code_file: reward.py}]
config: {model: MODEL, steps: 2, groups_per_step: 1, group_size: 2, sampling: {max_tokens: 6}}
""",
}


@pytest.fixture
def instance(tmp_path_factory):
    """Its own worker has one slot, so a separate collector must go to another."""
    with Instance(tmp_path_factory.mktemp("project") / "home", COPPICE_SLOTS="1") as running:
        yield running


@pytest.mark.full
@pytest.mark.timeout(600)
def test_a_project_reaches_every_job_and_a_worker_with_another_home(instance, tiny_model, tmp_path):
    def finished(route, **body):
        path = f"{route}/{instance.post(f'{route}/', **body)['id']}/"
        job = wait_until(lambda: (job := instance.get(path))["status"] in ENDED and job, 180, route)
        assert job["status"] == "succeeded", job["error"]
        return job

    def check_rewards(run):
        record = instance.wait_for(run, seconds=240)
        assert record["status"] == "succeeded", record["error"]
        assert any("hidden columns (gold) of the dataset in tasks.csv" in each for each in record["notices"])
        assert {int(each["reward"]) for each in instance.results(f"runs/{run}/rollouts/")} == {6}

    folder = write_tree(
        tmp_path / "project", {"data/shop.db": shop_database(tmp_path / "shop.db"), **PROJECT}
    )
    (folder / "run.yaml").write_text(PROJECT["run.yaml"].replace("MODEL", str(tiny_model)))
    launched = instance.command("run", "--detach", folder / "run.yaml")
    assert launched.returncode == 0, launched.stderr
    shutil.rmtree(folder)
    check_rewards(run := int(launched.stdout))

    environment = instance.results("environments/")[0]["id"]
    assert "/interpreters/" in finished("connection-tests", environment=environment)["result"]["check"]
    trial = finished("reward-trials", environment=environment, answer="ab", probe=False)
    assert trial["result"]["groups"][0]["rollouts"][0]["components"][0]["value"] == 3.02
    rescored = instance.results(f"rescores/{finished('rescores', run=run)['id']}/groups/")
    assert rescored and all(
        each["after"] == each["before"] for group in rescored for each in group["rollouts"]
    )
    small = {"groups_per_step": 1, "group_size": 2, "sampling": {"max_tokens": 6}}
    checks = finished(
        "preflights", name="dry", environment=environment, config={"model": str(tiny_model), **small}
    )["checks"]
    assert [each["name"] for each in checks if each["verdict"] in ("failed", "skipped")] == ["tools"]

    services, home = instance.services, tmp_path / "another-home"
    shutil.copytree(instance.home / "secrets", home / "secrets")
    (home / "runs").symlink_to(instance.home / "runs")  # Weights need a shared folder. Files do not.
    elsewhere = {
        "DATABASE_URL": services.database_url,
        "REDIS_URL": services.redis_url,
        "COPPICE_HOME": str(home),
    }
    with instance.worker("far", "rollouts", **elsewhere):
        check_rewards(
            instance.launch(environment, tiny_model, **small, steps=2, placement="separate", collectors=1)
        )
    assert list(home.glob("interpreters/*/*/lib/*/site-packages/sqlglot"))
