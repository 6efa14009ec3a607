import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollouts.errors import CoppiceError
from rollouts.images.references import reference
from tests.webapp.environments.mock_hub import commit_of, mock_hub
from tests.webapp.images.support import picture
from webapp.environments.hub.imports import start_hub_import
from webapp.environments.hub.layout import configs_of
from webapp.environments.models import Dataset, HubImport
from webapp.execution.kinds import hub_import
from webapp.execution.supervisor import supervise
from webapp.images.models import StoredImage
from webapp.jobs.lease import Lease
from webapp.workers.release import release

NAME = "someone/sums"


def parquet(*texts, metadata=None, **columns):
    pq.write_table(pa.table({"text": list(texts), **columns}, metadata=metadata), file := io.BytesIO())
    return file.getvalue()


def config(name, **more):
    files = [{"split": split, "path": f"{name}/{split}-*"} for split in ("train", "test")]
    return {"config_name": name, "data_files": files, **more}


SHARDS = {
    "README.md": b"# Sums",
    "easy/train-00000-of-00002.parquet": parquet("a", "b"),
    "easy/train-00001-of-00002.parquet": parquet("c", "d"),
    "easy/test-00000-of-00001.parquet": parquet("e"),
    "hard/train-00000-of-00001.parquet": parquet("f"),
}


@pytest.fixture
def hub(monkeypatch, settings, tmp_path):
    settings.COPPICE_HOME = tmp_path / "home"
    with mock_hub(monkeypatch) as server:
        server.add(NAME, SHARDS, [config("easy"), config("hard")])
        yield server


@pytest.fixture
def imported(hub, owner):
    """The rows of an import that runs in this process."""

    def imported(repository=NAME, **options):
        job = start_hub_import(repository=repository, **options, user=owner)
        hub_import.perform(Lease.take(HubImport, job.pk), [])
        job.refresh_from_db()
        assert not list(job.folder.iterdir())
        return list(job.dataset.tasks.order_by("index").values_list("data", flat=True))

    return imported


def texts(rows):
    return "".join(row["text"] for row in rows)


def test_a_job_imports_every_shard_of_a_split(hub, patch_jobs, api, browser):
    job = api.create("hub-imports/", repository=f"https://huggingface.co/datasets/{NAME}", config="easy")[
        "id"
    ]
    assert f'hx-get="/datasets/imports/{job}/"' in browser.get(f"/datasets/imports/{job}/").text
    assert "is being imported" in browser.get("/datasets/").text
    supervise(HubImport, job)
    ended = api.get(f"hub-imports/{job}/").json()
    assert (ended["status"], ended["error"], ended["commit"]) == ("succeeded", "", commit_of("main"))
    assert texts(row["data"] for row in api.results(f"datasets/{ended['dataset']}/rows/")) == "abcd"
    page = browser.get(f"/datasets/imports/{job}/", follow=True).text
    assert f"Hugging Face {NAME}, config easy, split train, commit {commit_of('main')[:12]}" in page


def test_config_split_and_revision_choose_the_files(hub, imported):
    hub.add(NAME, SHARDS, [config("easy"), config("hard", default=True)], revision="v1")
    assert texts(imported(config="easy", split="test")) == "e"
    assert texts(imported(revision="v1")) == texts(imported(revision=commit_of("v1"))) == "f"


def test_a_row_limit_downloads_no_more_than_it_needs(hub, imported):
    assert texts(imported(config="easy", max_rows=1)) == "a" and len(hub.downloaded) == 1
    assert texts(imported(config="easy", max_rows=3)) == "abc"
    hub.add("someone/lines", {"rows.jsonl.gz": gzip.compress(b'{"text": "a"}\n\n{"text": "b"}\n{broken')})
    assert texts(imported("someone/lines", max_rows=2)) == "ab"
    with pytest.raises(CoppiceError, match=r"rows\.jsonl\.gz: line 4: this is not valid JSON"):
        imported("someone/lines")


def test_a_loading_script_is_never_fetched(hub, imported):
    hub.add("someone/old", {"old.py": b"raise SystemExit", "raw/train.csv": b"text,a\nraw,1\n"})
    with pytest.raises(CoppiceError, match="needs its loading script, which is never run"):
        imported("someone/old")
    hub.add("someone/old", {"plain/train/0000.parquet": parquet("x")}, revision=hub_import.CONVERTED)
    assert texts(imported("someone/old")) == "x" and hub.downloaded == ["plain/train/0000.parquet"]


def test_class_labels_get_their_names(hub, imported):
    features = {"label": {"names": ["no", "yes"], "_type": "ClassLabel"}, "text": {"dtype": "string"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    hub.add("someone/labels", {"train.parquet": parquet("a", "b", label=[1, -1], metadata=metadata)})
    assert [(row["label"], row["label_name"]) for row in imported("someone/labels")] == [
        (1, "yes"),
        (-1, None),
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "Choose a config. The dataset has: easy, hard."),
        ({"config": "easy", "split": "dev"}, "There is no split 'dev'. The dataset has: train, test."),
        ({"revision": "v9"}, "has no revision 'v9'"),
        ({"repository": "someone/absent"}, "The hub has no dataset 'someone/absent'"),
        ({"repository": "someone/gated"}, "is gated"),
        ({"repository": "someone/pictures"}, "has no table files"),
        ({"repository": "someone/cut"}, "a.parquet: the file is damaged or cut short"),
    ],
)
def test_a_failure_names_its_cause(hub, imported, options, expected):
    hub.add("someone/gated", {"a.csv": b"text\na\n"})
    hub.add("someone/pictures", {"a.png": b""})
    hub.add("someone/cut", {"a.parquet": parquet("a")[:-9]})
    hub.gated.add("someone/gated")
    with pytest.raises(CoppiceError) as caught:
        imported(**options)
    assert expected in str(caught.value) and not Dataset.objects.exists()


def test_a_failure_is_listed_until_it_is_tried_again(owner, browser):
    release(start_hub_import(repository=NAME, user=owner), "failed", error="Choose a config.")
    assert "was not imported. Choose a config." in browser.get("/datasets/").text
    start_hub_import(repository=NAME, config="easy", user=owner)
    assert "was not imported" not in browser.get("/datasets/").text


def test_a_split_past_the_limit_is_refused_undownloaded(hub, imported, monkeypatch):
    monkeypatch.setattr(hub_import, "MAX_BYTES", 100)
    with pytest.raises(CoppiceError, match="Set a row limit"):
        imported(config="easy")
    assert not hub.downloaded


@pytest.mark.parametrize(
    "body",
    [{"repository": "../a"}, {"repository": "a/b/c"}, {"revision": "../a"}, {"max_rows": 0}, {"split": "\0"}],
)
def test_bad_input_queues_nothing(api, browser, body):
    assert list(api.post("hub-imports/", {"repository": NAME, **body}).json()) == list(body)
    assert browser.post("/datasets/import/", {"repository": NAME, **body}).status_code == 400
    assert not HubImport.objects.exists()


@pytest.mark.parametrize(
    ("paths", "declared", "splits"),
    [
        ("a.csv b.csv .x.csv dataset_infos.json", None, {"train": "a.csv b.csv"}),
        ("my_train.csv dev1.csv latest.csv", None, {"train": "my_train.csv", "validation": "dev1.csv"}),
        (
            "d/test/train.csv d/training/a.csv",
            None,
            {"train": "d/training/a.csv", "test": "d/test/train.csv"},
        ),
        (
            "data/hard-00000-of-00001-ab.parquet test.parquet",
            None,
            {"hard": "data/hard-00000-of-00001-ab.parquet"},
        ),
        ("train.csv test.csv metadata.json", None, {"train": "train.csv", "test": "test.csv"}),
        ("train.csv labels.json stats.parquet", None, {"train": "train.csv"}),
        ("rows.csv metadata.json", None, {"train": "rows.csv"}),
        ("train.csv train.parquet", None, {"train": "train.parquet"}),
        ("a.csv d/b.csv", {"data_files": "*.csv"}, {"train": "a.csv"}),
        (
            "a.csv d/e/b.csv c.csv",
            {"data_files": ["./c.csv", "**/[ab].csv"]},
            {"train": "c.csv a.csv d/e/b.csv"},
        ),
        ("a.csv b.csv", {"data_files": [{"split": "x", "path": ["b.csv"]}]}, {"x": "b.csv"}),
        ("train.csv en/test.csv", {"data_dir": "en/"}, {"test": "en/test.csv"}),
    ],
)
def test_the_hubs_conventions_for_splits(paths, declared, splits):
    found = configs_of(paths.split(), declared and [{"config_name": "default", **declared}])
    assert found == {"default": {split: files.split() for split, files in splits.items()}}


def test_json_beside_a_table_of_another_name_is_not_guessed_at():
    with pytest.raises(CoppiceError, match=r"whether labels\.json or rows\.csv holds the rows"):
        configs_of(["rows.csv", "labels.json"], None)


def test_image_columns_and_image_folders_are_imported(hub, imported):
    first, second = picture(1), picture(2, "JPEG")
    hub.add("someone/packed", {"train.parquet": parquet("a", image=[{"bytes": first.data, "path": "a.png"}])})
    table = b"file_name,label\nb.jpg,2\nbroken.png,3\n"
    hub.add(
        "someone/loose", {"train/metadata.csv": table, "train/b.jpg": second.data, "train/broken.png": b"no"}
    )
    assert imported("someone/packed") == [{"text": "a", "image": reference(first.sha256)}]
    assert imported("someone/loose", max_rows=1) == [{"file_name": reference(second.sha256), "label": "2"}]
    assert {bytes(each.data) for each in StoredImage.objects.all()} == {first.data, second.data}
    with pytest.raises(CoppiceError, match=r"train/metadata.csv: row 2 .*broken.png"):
        imported("someone/loose")
