"""From a run file's `files`, through the client's upload, to the stored revision and its pages."""

import io
import zipfile
from pathlib import Path

import pytest
from asgiref.sync import async_to_sync
from django.core.files.uploadedfile import SimpleUploadedFile

from coppice.files import FilesError, digest, uploaded
from rollouts.errors import CoppiceError
from tests.support.archives import write_tree, zipped
from tests.webapp.pages.html_forms import fields_of
from tests.webapp.projects.conftest import person
from webapp.accounts.models import Project
from webapp.environments import archives
from webapp.environments.models import Environment, FileArchive
from webapp.run_files.run_file import load_run_file

TREE = {
    "shop/agent.py": "print(1)",
    "shop/check.py": "print(2)",
    "shop/data/shop.db": b"SQLite format 3\0\xff",
    "shop/data/big.log": "ignored",
    "shop/.gitignore": "*.log\n",
    "shop/.env": "KEY=secret",
    "shop/.git/config": "",
    "shop/any-name/pyvenv.cfg": "",
    "shop/__pycache__/agent.pyc": "",
}
SHOP = [".gitignore", "agent.py", "check.py", "data/shop.db"]
AGENT = "provider: {kind: command, command: [a], "


@pytest.fixture
def sent():
    return []


@pytest.fixture
def upload(api, sent):
    def request(method, path, params=None, data=None, files=None, timeout=None):
        if files:
            sent.append(SimpleUploadedFile(files["file"][0], files["file"][1].read()))
        answer = api.post(path, {**data, "file": sent[-1]}, "multipart") if files else api.get(path, params)
        assert answer.status_code < 300, answer.text
        return answer.json()

    return lambda spec, project=None: uploaded(spec, project, request)


@pytest.fixture
def spec_of(tmp_path, upload, dataset):
    write_tree(tmp_path, TREE)

    def spec_of(settings):
        (tmp_path / "run.yaml").write_text(
            f"environment: {{dataset: {dataset}, {settings}}}\nconfig: {{model: m}}"
        )
        return upload(load_run_file(tmp_path / "run.yaml").environments[0][0].spec)

    return spec_of


def names(owner):
    return [each["name"] for each in FileArchive.objects.get(digest=owner["files_archive"]).files]


def test_what_each_form_uploads(spec_of, tmp_path):
    assert names(spec_of("files: shop")) == SHOP
    assert names(spec_of("files: [shop/]")) == [f"shop/{name}" for name in SHOP]
    assert names(spec_of(f"files: ['{tmp_path}/shop/data', shop/.env]")) == ["data/shop.db", "shop/.env"]
    assert names(spec_of(AGENT + "files: [shop/data/shop.db]}")["provider"]) == ["shop/data/shop.db"]
    assert names(spec_of("provider: {kind: tools, code: 'def f(): 1', files: shop}")) == SHOP
    mixed = spec_of("files: {db: {file: shop/data}, note: text}")
    assert (names(mixed), mixed["files"]) == (["db/shop.db"], {"note": "text"})
    released = spec_of(AGENT + "files: [shop/agent.py]}")["provider"]
    assert released == {"kind": "command", "command": ["a"], "files": {"shop/agent.py": "print(1)"}}
    with pytest.raises(CoppiceError, match=r"environment\.files\.nowhere: Cannot read"):
        spec_of("files: [nowhere]")


def test_the_verifiers_files_are_left_out_of_a_folder_that_the_agent_gets(spec_of):
    verify = "verify: {command: [b], files: [shop/check.py, shop/data/shop.db]}"
    spec = spec_of(f"files: shop, {AGENT} files: [shop/data/shop.db], {verify}}}")
    assert names(spec) == [".gitignore", "agent.py"]
    assert names(spec["provider"]) == ["shop/data/shop.db"]
    assert names(spec["provider"]["verify"]) == ["shop/check.py", "shop/data/shop.db"]


def test_a_link_is_copied_unless_it_would_bring_in_what_is_left_out(spec_of, tmp_path):
    (tmp_path / "shop/linked").symlink_to("data")
    assert names(spec_of("files: shop")) == [*SHOP, "linked/shop.db"]
    for target in (".env", "../run.yaml", "..", "nothing"):
        (link := tmp_path / "shop/out").symlink_to(target)
        with pytest.raises(FilesError, match="out is a link to"):
            spec_of("files: shop")
        link.unlink()
    link.symlink_to("../run.yaml")
    assert "shop/out" in names(spec_of("files: [shop, shop/out]"))


def test_the_same_files_are_sent_and_stored_once_in_each_project(spec_of, upload, api, sent, tmp_path):
    first, shop = spec_of("files: shop"), tmp_path / "shop"
    (shop / "data/big.log").write_text("changed")
    assert upload({"files": shop}) == first and len(sent) == 1 and digest(shop) == first["files_archive"]
    repacked = zipped({name: (shop / name).read_bytes() for name in SHOP[::-1]}, zipfile.ZIP_STORED)
    answer = api.post("file-archives/", {"file": SimpleUploadedFile("a.zip", repacked.read())}, "multipart")
    assert (answer.status_code, FileArchive.objects.count()) == (200, 1)
    assert upload({"files": shop}, Project.objects.create(name="other").pk) == first and len(sent) == 2
    (shop / "agent.py").chmod(0o755)
    assert upload({"files": shop}) != first
    assert names(upload({"files": [Path(__file__)]})) == ["test_files.py"]


def test_a_revision_pins_shows_and_keeps_its_files(spec_of, api, browser, definition, monkeypatch):
    monkeypatch.setattr(archives, "PART_BYTES", 100)
    verify = "verify: {command: [b], files: [shop/check.py]}"
    spec = spec_of(f"files: {{.: {{file: shop}}, <b>: text}}, {AGENT} files: [shop/data], {verify}}}")
    pk = api.create("environments/", **definition, **spec)["id"]
    page, edit = browser.get(f"/environments/{pk}/"), f"/environments/{pk}/edit/"
    assert all(
        text in page.text for text in ("data/shop.db", "17\xa0bytes", "verifier&#x27;s files", "&lt;b&gt;")
    )

    async def whole(response):
        return b"".join([part async for part in response.streaming_content])

    stored = FileArchive.objects.get(digest=spec["files_archive"])
    link = f"/api/v1/file-archives/{stored.pk}/download/"
    assert link in page.text and stored.parts.count() > 2
    downloaded = zipfile.ZipFile(io.BytesIO(async_to_sync(whole)(browser.get(link))))
    assert downloaded.read("data/shop.db") == TREE["shop/data/shop.db"]

    assert browser.post(edit, fields_of(browser.get(edit))).status_code == 302
    record = api.get(f"environments/{pk}/").json()
    assert api.put(f"environments/{pk}/", record).json()["revision"] == 1
    assert Environment.objects.get(pk=api.create("environments/", **record)["id"]).revision.spec[
        "files_archive"
    ]
    assert api.patch(f"environments/{pk}/", {"files_archive": None}).json()["files_archive"] is None
    assert api.results(f"environments/{pk}/revisions/")[0]["files_archive"] == stored.digest


def test_files_need_the_code_permission_and_stay_in_their_project(spec_of, api, definition):
    spec, project = spec_of(f"files: shop, {AGENT} files: [shop/data]}}"), Project.objects.get()
    pk, member = api.create("environments/", **definition, **spec)["id"], person("m", {project: "member"}).api
    file = SimpleUploadedFile("a.zip", zipped({"a": "b"}).read())
    assert member.post("file-archives/", {"file": file}, "multipart").status_code == 403
    without = {**spec["provider"], "files_archive": None}
    for change in ({"files": {"json.py": ""}}, {"files_archive": None}, {"provider": without}):
        assert member.patch(f"environments/{pk}/", change).status_code == 403, change
    assert (
        member.patch(f"environments/{pk}/", {"retries": 1}).json()["files_archive"] == spec["files_archive"]
    )

    elsewhere = api.upload(b"text\nhello\n", project=Project.objects.create(name="other").pk).json()["id"]
    answer = api.post("environments/", {**definition, **spec, "dataset": elsewhere})
    assert answer.status_code == 400 and "no files with this hash" in answer.json()["files_archive"][0]
    assert "run file" in api.post("environments/", {**definition, "files": ["shop"]}).json()["files"][0]
