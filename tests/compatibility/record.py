"""Records this checkout as a release: `python -m tests.compatibility.record`. See docs/releasing.md."""

import gzip
import io
import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import django

from tests.compatibility import stored
from tests.compatibility.stored import MADE_IN
from tests.support.instance import ENDED, ROWS, VOWELS, Instance
from tests.support.models import save_tiny_model
from tests.support.receiver import receiving
from tests.support.waiting import wait_until
from tests.webapp.images.support import picture

ROOT = Path.cwd()
SECRET = "not-a-real-key"
VIEWER = {"username": "viewer", "password": "not-a-real-password"}
STEPS = 12
RUN_FILE = """\
name: From a run file
kind: evaluation
checkpoint: {checkpoint}
priority: 2
environment:
  dataset: tasks.csv
  prompt: {{user: "{{{{ text }}}}"}}
  rewards:
    - {{kind: python, code_file: reward.py}}
  secrets:
    FILE_KEY: {{file: key.txt}}
config:
  eval: {{max_tokens: 4}}
"""
# Time would end the tokens, and the sweeper would delete the others.
EXPIRING = {
    "accounts_apitoken": "expires_at",
    "automation_delivery": "created_at",
    "environments_connectiontest": "created_at",
}


def main():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    release = stored.RELEASES / version
    if release.exists():
        sys.exit(f"{release} exists, and a release is recorded once. Raise the version in pyproject.toml.")
    if output_of("git", "status", "--porcelain"):
        sys.exit("This checkout has changes. Commit them, so that the record is of one commit.")
    # A job's process does not start in this folder, so it may find another copy of Coppice.
    found = output_of(sys.executable, "-c", "import webapp; print(webapp.__path__[0])", cwd="/")
    if Path(found) != ROOT / "webapp":
        sys.exit(f"Python imports {found}, which is not of this checkout. Set PYTHONPATH={ROOT}.")
    MADE_IN.mkdir()
    release.mkdir()
    try:
        record_instance(release)
        record_surface(release)
        refuse_traces_of_this_machine(release)
    except BaseException:
        shutil.rmtree(release)
        raise
    finally:
        shutil.rmtree(MADE_IN)
    print(f"Recorded {ROOT} in {release}.")


def output_of(*command, cwd=ROOT):
    return subprocess.check_output(command, cwd=cwd, text=True, timeout=60).strip()


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def record_surface(release):
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    from tests.compatibility.surface import openapi, surface  # It needs Django's apps.

    write_json(release / "openapi.json", openapi())
    write_json(release / "surface.json", surface())


def record_instance(release):
    save_tiny_model(MADE_IN / "model", hidden_size=16, intermediate_size=32)
    with receiving() as receiver:
        instance = Instance(MADE_IN / "home", COPPICE_WEBHOOK_HOSTS=receiver.host)
        try:
            instance.start("--no-worker")  # Its own worker would be named after this machine.
            with instance.worker("worker", "train,rollouts,control"):
                facts, paths = populate(instance, receiver)
                for table, column in EXPIRING.items():
                    instance.query(
                        f"UPDATE {table} SET {column} = {column} + interval '100 years' RETURNING id"
                    )
                answers = {
                    path: stored.answer(instance, path) for path in [*paths, *paths_of_records(instance)]
                }
                assert not (bad := {k: v for k, v in answers.items() if not isinstance(v, dict | list)}), bad
                for token in answers["tokens/?page_size=1000"]["results"]:
                    del token["last_used_at"]  # Reading it changes it.
                stored.write(release / "answers.json.gz", json.dumps(answers, indent=1))
                facts["prometheus"] = stored.scraped(instance)
                stored.save(instance, release)

                instance.post(f"runs/{facts['paused_run']}/resume/")
                instance.wait_for(facts["paused_run"], "succeeded", seconds=300)
                facts["course"] = stored.course_of(instance, facts["paused_run"])
        finally:
            instance.discard()
    write_json(release / "instance.json", {"commit": output_of("git", "rev-parse", "HEAD"), **facts})


def populate(instance, receiver):
    """What the test must know, and the routes of records that no list has."""

    def finished(route, **body):
        path = f"{route.rpartition('/')[2]}/{instance.post(f'{route}/', **body)['id']}/"
        wait_until(lambda: instance.get(path)["status"] in ENDED, 300, lambda: instance.get(path))
        assert instance.get(path)["status"] == "succeeded", instance.get(path)
        return path

    def last_checkpoint(run):
        instance.wait_for(run, "succeeded", seconds=300)
        return instance.results(f"runs/{run}/checkpoints/")[-1]["id"]

    def revise(environment, **fields):
        instance.api.patch(f"environments/{environment}/", json=fields).raise_for_status()

    webhook = instance.post("webhooks/", name="Nightly report", url=receiver.url)
    receiver.answers.append(500)
    instance.post(f"webhooks/{webhook['id']}/test/")

    awkward = {
        "text": 'nommez une couleur: "é" 色 🎨 \\ \'',
        "extra": {"list": [1, 2.5, None], "large": 2**63},
    }
    tasks, held_out = instance.upload([*ROWS, awkward], "Colours"), instance.upload(ROWS[:4], "Held out")
    instance.post(f"datasets/{tasks}/split/", size=0.2)
    # The model is shown a secret's name in place of its value, which proves that the value was decrypted.
    prompt = {"system": SECRET, "user": "{{ text }}"}
    environment = instance.create_environment(
        "Vowels", dataset=tasks, eval_dataset=held_out, prompt=prompt, secrets={"SHOP_KEY": SECRET}
    )
    model, fast = MADE_IN / "model", {"learning_rate": 0.02}
    lora = instance.launch(
        environment, model, "LoRA", lora={"rank": 4}, optimizer=fast, checkpoints={"every": 2}
    )
    checkpoint = last_checkpoint(lora)
    instance.post(f"checkpoints/{checkpoint}/pin/")

    consonants = {"kind": "python", "name": "vowels", "code": VOWELS.replace("return ", "return -")}
    revise(environment, rewards=[consonants, {"kind": "regex", "pattern": "red|blue", "weight": 0.5}])
    finished("rescores", run=lora)
    stacked = {"steps": 2, "lora": {"rank": 4, "stack": True}}
    fork = instance.post(f"checkpoints/{checkpoint}/forks/", name="Its fork", config=stacked)["id"]
    export = finished(f"checkpoints/{last_checkpoint(fork)}/exports", format="merged")
    finished(f"checkpoints/{checkpoint}/exports", format="adapter")

    files = {"tasks.csv": "text\nred\nblue\n", "reward.py": VOWELS, "key.txt": f"{SECRET}-either\n"}
    (MADE_IN / "run-file").mkdir()
    for name, text in {**files, "run.yaml": RUN_FILE.format(checkpoint=checkpoint)}.items():
        (MADE_IN / "run-file" / name).write_text(text)
    launched = instance.command("run", MADE_IN / "run-file/run.yaml", "--key", "nightly", "--detach")
    assert launched.returncode == 0, launched.stderr
    evaluation = instance.wait_for(int(launched.stdout), "succeeded", seconds=300)["id"]

    small = {"model": str(model), "groups_per_step": 2, "group_size": 4, "sampling": {"max_tokens": 6}}
    unlisted = [
        finished("reward-trials", environment=environment, answer="blue"),
        finished("connection-tests", environment=environment),
        finished("prompt-previews", environment=environment, model=str(model)),
        finished("preflights", name="Checked first", environment=environment, config=small),
    ]

    # Slow enough to be paused well before its end.
    slowly = VOWELS.replace("    return", "    import time; time.sleep(0.1)\n    return")
    revise(environment, rewards=[{"kind": "python", "name": "vowels", "code": slowly}])
    settings = {"steps": STEPS, "seed": 7, "max_staleness": 0, "optimizer": {**fast, "schedule": "linear"}}
    paused = instance.launch(environment, model, "All weights", **settings)
    instance.wait_for(paused, step=3, seconds=300)
    instance.post(f"runs/{paused}/pause/")
    assert instance.wait_for(paused, "paused")["step"] <= STEPS - 2

    with stored.browser(instance) as owner:
        owner.get(instance.sign_in_url)
        passwords = dict.fromkeys(["password1", "password2"], VIEWER["password"])
        stored.submit(owner, "/admin/accounts/user/add/", username=VIEWER["username"], **passwords)
    project = instance.post("projects/", name="Second project")["id"]
    instance.post(f"projects/{project}/members/", username=VIEWER["username"], role="viewer")

    populate_what_0_2_added(instance, lora, small)

    def delivered():
        deliveries = instance.results("webhook-deliveries/")
        ended = [each for each in deliveries if each["payload"]["type"] == "run.succeeded"]
        # Two runs and an evaluation, and the sweep's two, of which one ended twice.
        return len(ended) == 6 and all(each["status"] != "pending" for each in deliveries)

    wait_until(delivered, 60, lambda: instance.results("webhook-deliveries/"))
    rollout = instance.results(f"runs/{lora}/rollouts/")[-1]
    facts = {
        "token": instance.token,
        "viewer": {**VIEWER, "project": project},
        "webhook": {"id": webhook["id"], "secret": webhook["secret"]},
        "secret": {"name": "SHOP_KEY", "value": SECRET},
        "export": instance.get(export)["id"],
        "keyed_run": {"key": "nightly", "id": evaluation},
        "paused_run": paused,
        "pages": {  # Each with some text that it shows.
            "/": "All weights",
            "/datasets/": "Held out",
            f"/datasets/{tasks}/": "name a colour 3",
            "/environments/": "Vowels",
            f"/environments/{environment}/": "SHOP_KEY",
            f"/environments/{environment}/edit/": "time.sleep",
            f"/environments/{environment}/bench/": "time.sleep",
            f"/runs/{lora}/": "Its fork",
            f"/runs/{fork}/": "LoRA",
            f"/runs/{evaluation}/": "From a run file",
            f"/runs/{paused}/": "All weights",
            f"/runs/{lora}/rollouts/?step=1": "name a colour",
            f"/runs/{lora}/search/": "LoRA",
            f"/runs/{lora}/rescore/{instance.results('rescores/')[0]['id']}/": "LoRA",
            f"/runs/preflights/{instance.results('preflights/')[0]['id']}/": "Checked first",
            f"/compare/?run={lora}&run={paused}": "All weights",
            f"/groups/{rollout['group']}/": "name a colour",
            f"/rollouts/{rollout['id']}/": "name a colour",
            f"/rollouts/{rollout['id']}/tokens/": "assistant",
            f"/projects/{project}/": VIEWER["username"],
            f"/webhooks/{webhook['id']}/": "Nightly report",
            "/admin/runs/run/": "Its fork",
        },
    }
    return facts, [
        *unlisted,
        f"comparison/?run={lora}&run={fork}",
        f"comparison/tasks/?before={lora}:0&after={lora}:3",
    ]


def populate_what_0_2_added(instance, labelled, config):
    """Labels, images, a project's files, demonstrations, a sweep, and a run that was given more steps."""
    labels = {"tags": ["best"], "notes": "Keep it."}
    instance.api.patch(f"runs/{labelled}/", json=labels).raise_for_status()

    instance.upload([{"image": picture(1).url, "colour": "blue"}], "Pictures")

    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr("scoring.py", VOWELS)
    uploaded = instance.api.post("file-archives/", files={"file": ("project.zip", archive.getvalue())})
    environment = instance.create_environment(
        "With files",
        dataset=instance.upload([row | {"reply": "blue"} for row in ROWS], "Demonstrations"),
        prompt={"user": "{{ text }}", "assistant": "{{ reply }}"},
        files_archive=uploaded.raise_for_status().json()["digest"],
    )
    taught = config | {"steps": 1, "lora": {"rank": 2}, "loss": {"name": "sft"}}
    del taught["group_size"]
    sweep = instance.post(
        "sweeps/", name="Seeds", environment=environment, config=taught, grid={"seed": [1, 2]}
    )
    for run in sweep["runs"]:
        instance.wait_for(run["id"], "succeeded", seconds=300)
    instance.post(f"runs/{run['id']}/resume/", config={"steps": 2})
    instance.wait_for(run["id"], "succeeded", seconds=300)


def paths_of_records(instance):
    lists_and_parts = {
        "datasets": ["rows/?page_size=1000"],
        "environments": ["revisions/", "data-check/"],
        "exports": [],
        "file-archives": [],
        "launch-keys": [],
        "preflights": [],
        "projects": ["members/", "audit-log/?page_size=1000"],
        "rescores": ["summary/", "groups/"],
        "rollouts": [],
        "runs": [
            *(
                "metrics/",
                "evals/",
                "checkpoints/",
                "events/?page_size=1000",
                "groups/",
                "findings/",
                "ledger/",
            ),
            *("changes/", "lineage/", "clone/", "run-file/", "curves/reward_mean/", "rollouts/export/"),
        ],
        "sweeps": [],
        "tokens": None,
        "webhook-deliveries": [],
        "webhooks": [],
    }
    for name, parts in lists_and_parts.items():
        yield f"{name}/?page_size=1000"
        for record in instance.results(f"{name}/") if parts is not None else []:
            yield from (f"{name}/{record['id']}/{part}" for part in ["", *parts])
    for run in instance.results("runs/"):
        path = f"runs/{run['id']}"
        yield from (f"{path}/logs/{each['name']}/" for each in instance.get(f"{path}/logs/")["results"])
        yield from (f"groups/{each['id']}/" for each in instance.results(f"{path}/groups/"))
        yield from (f"checkpoints/{each['id']}/" for each in instance.results(f"{path}/checkpoints/"))
        yield f"rollouts/{instance.results(f'{path}/rollouts/')[-1]['id']}/tokens/"


def refuse_traces_of_this_machine(release):
    for path in release.iterdir():
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        for trace in (str(ROOT), sys.prefix, f"{Path.home()}/"):
            assert (at := content.find(trace.encode())) < 0, (path, content[max(0, at - 200) : at + 200])


if __name__ == "__main__":
    main()
