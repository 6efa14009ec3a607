"""What the client and a run file send of a folder, read as the server reads it."""

import io
import json
import zipfile
from types import SimpleNamespace

import pytest
from PIL import Image as Pillow

from coppice import tables
from rollouts.errors import CoppiceError
from rollouts.images.references import images_in
from tests.support.archives import write_tree
from tests.webapp.images.support import picture
from webapp.run_files.run_file import load_run_file
from webapp.tables.upload import read_upload

A, B = picture(1), picture(2, "JPEG")
NAMES = ["scans/a, b.png", "scans/é.jpg"]


@pytest.fixture
def folder(tmp_path):
    table = f'label;picture\n1;"{NAMES[0]}"\n2;{NAMES[1]}\n'
    files = {"metadata.csv": table, NAMES[0]: A.data, NAMES[1]: B.data, "holiday.png": picture(3).data}
    files["rows.jsonl"] = "\n".join(json.dumps({"picture": name, "note": "../outside.png"}) for name in NAMES)
    (tmp_path / "outside.png").write_bytes(picture(4).data)
    return write_tree(tmp_path / "set", files)


def sent(path, images=False):
    def request(*_, files, **__):
        parts = {key: io.BytesIO(file.read()) for key, (_, file) in files.items()}
        rows = read_upload(parts["file"], files["file"][0], images=parts.get("images")).rows
        return {
            "images": images_in(rows),
            "packed": "images" in parts and zipfile.ZipFile(parts["images"]).namelist(),
        }

    return tables.upload(SimpleNamespace(request=request), path, "name", None, images)


def test_a_folder_goes_whole_and_a_table_takes_only_what_it_names(folder):
    assert sent(folder)["images"] == sent(folder / "rows.jsonl", folder / "scans")["images"] == [A, B]
    for table in ("metadata.csv", "rows.jsonl"):
        assert sent(folder / table, True) == {"images": [A, B], "packed": NAMES}
    assert sent(folder / "metadata.csv") == {"images": [], "packed": False}


def test_a_changed_image_changes_the_digest(folder):
    before = [tables.digest(folder), tables.digest(folder / "metadata.csv", True)]
    (folder / NAMES[0]).touch()
    assert [tables.digest(folder), tables.digest(folder / "metadata.csv", True)] == before
    (folder / NAMES[0]).write_bytes(picture(5).data)
    assert not {tables.digest(folder), tables.digest(folder / "metadata.csv", True)} & {*before}


def test_rows_may_hold_bytes_and_pillow_images_which_stay_upright(tmp_path):
    (turned := Pillow.new("RGB", (6, 2))).getexif()[0x0112] = 6
    rows = [{"image": turned}, {"image": {"bytes": B.data, "path": None}}, {"image": Pillow.new("L", (3, 1))}]
    first, second, third = sent(tables.as_file(rows, "data", tmp_path))["images"]
    assert (first.open().size, second, third.width) == ((2, 6), B, 3)


def test_a_run_file_checks_the_columns_of_a_folders_table(folder):
    def load(column):
        environment = {"dataset": "set", "prompt": {"user": "Which?", "images": [column]}}
        environment["rewards"] = [{"kind": "exact_match", "column": "label"}]
        (path := folder.parent / "run.yaml").write_text(
            json.dumps({"environment": environment, "config": {"model": "m"}})
        )
        return load_run_file(path).environments[0][0].datasets

    assert load("picture") == {"dataset": folder}
    with pytest.raises(CoppiceError, match="label, picture"):
        load("image")
