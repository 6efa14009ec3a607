"""A release's instance as files, and the way back from them. See docs/releasing.md."""

import gzip
import json
import re
import subprocess
import tarfile
from hashlib import sha256
from pathlib import Path

import httpx
import psycopg
import yaml
from prometheus_client.parser import text_string_to_metric_families

from webapp.local.services import running_services

RELEASES = Path(__file__).parent / "releases"
MADE_IN = Path("/tmp/coppice-release")
"""Holds `home`, `model` and `run-file` while an instance is made. Runs and adapters name it."""
NOT_KEPT = re.compile(
    r"home/(postgres|broker|logs|services\.json|.*url|python|secrets/(postgres|broker))|.*\.(lock|out)"
)
# Only psql reads the first, and only Postgres 17 and newer know the second.
NOT_PORTABLE = re.compile(r"^(\\(un)?restrict \w+|SET transaction_timeout = 0;)\n", re.M)


def write(path, text):
    path.write_bytes(gzip.compress(text.encode(), mtime=0))


def read(path):
    return gzip.decompress(path.read_bytes()).decode()


def save(instance, release):
    """The database is plain SQL, which any Postgres takes. A worker's row describes the machine, so it stays."""
    options = [
        "--inserts",
        "--no-owner",
        "--no-privileges",
        "--no-comments",
        "--exclude-table-data=workers_worker",
    ]
    command = ["pg_dump", *options, instance.services.database_url]
    dump = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=120).stdout.decode()
    write(release / "database.sql.gz", NOT_PORTABLE.sub("", dump))

    def kept(member):
        return (
            None
            if NOT_KEPT.fullmatch(member.name)
            else member.replace(uid=0, gid=0, uname="", gname="", deep=False)
        )

    with tarfile.open(release / "files.tar.gz", "w:gz") as archive:
        for path in sorted(MADE_IN.iterdir()):
            archive.add(path, path.name, filter=kept)


def restore(release, folder):
    """Nothing changes but the name of the folder, where the database and JSON files have it, and their checksums."""

    def moved(text):
        return text.replace(str(MADE_IN), str(folder))

    with tarfile.open(release / "files.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    _replace([*folder.rglob("*.json"), *folder.rglob("SHA256SUMS")], str(MADE_IN), str(folder))
    with running_services(folder / "home") as services, psycopg.connect(services.database_url) as database:
        database.execute(moved(read(release / "database.sql.gz")))


def _replace(files, old, new):
    """A changed file's checksum changes wherever it is noted: beside it, and in the manifests of its forks."""
    for path in files:
        if old.encode() in (before := path.read_bytes()):
            path.write_bytes(after := before.replace(old.encode(), new.encode()))
            _replace(files, sha256(before).hexdigest(), sha256(after).hexdigest())


def answer(instance, path):
    """What the API says, as if the instance had not moved."""
    response = instance.api.get(path)
    if response.status_code != 200:
        return f"{response.status_code}: {response.text}"
    text = response.text.replace(str(instance.home.parent), str(MADE_IN)).replace(instance.url, "")
    match response.headers["content-type"].partition(";")[0]:
        case "application/json":
            return json.loads(text)
        case "application/x-ndjson":
            return [json.loads(line) for line in text.splitlines()]
        case "application/yaml":
            return yaml.safe_load(text)


def scraped(instance):
    """Each of our Prometheus metrics, with its type and its labels."""
    families = text_string_to_metric_families(
        instance.api.get(f"{instance.url}/metrics").raise_for_status().text
    )
    return {
        each.name: {
            "type": each.type,
            "labels": {name: True for sample in each.samples for name in sample.labels},
        }
        for each in families
        if each.name.startswith("coppice_")
    }


def course_of(instance, run):
    """What the seed and the settings decide, on any machine: each step's tasks and learning rate."""
    return [
        {
            "step": each["step"],
            "learning_rate": each["learning_rate"],
            "tasks": sorted(
                group["task"] for group in instance.results(f"runs/{run}/groups/", step=each["step"])
            ),
        }
        for each in instance.results(f"runs/{run}/metrics/")
    ]


def browser(instance):
    return httpx.Client(base_url=instance.url, timeout=60, trust_env=False)


def submit(client, path, **fields):
    """Fills in the form on a page, which must then lead elsewhere."""
    client.get(path).raise_for_status()
    response = client.post(path, data={**fields, "csrfmiddlewaretoken": client.cookies["csrftoken"]})
    assert response.is_redirect, response.text
