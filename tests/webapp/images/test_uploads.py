import base64
import hashlib
import io
import json
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from PIL import Image as Pillow

from rollouts.errors import InvalidInput, TooLarge
from rollouts.images.references import images_in
from tests.support.archives import zipped
from tests.webapp.images.support import picture
from webapp.environments.models import Dataset
from webapp.images.models import StoredImage
from webapp.tables.upload import read_upload

A, B, C = picture(1), picture(2, "JPEG"), picture(3, "WEBP")


def named(image):
    return {"type": "image", "sha256": hashlib.sha256(image.data).hexdigest()}


def jsonl(*rows):
    return "\n".join(map(json.dumps, rows)).encode()


def parquet(**columns):
    pq.write_table(pa.table(columns), content := io.BytesIO())
    return content.getvalue()


def read(content, **options):
    file = zipped(content) if isinstance(content, dict) else io.BytesIO(content)
    return read_upload(file, "upload", **options).rows


def encoded(size, kind):
    Pillow.new("1", size).save(content := io.BytesIO(), kind)
    return content.getvalue()


def test_parquet_has_images_as_structs_lists_and_plain_bytes():
    audio = {"bytes": b"RIFF\xff\xff\xff\xffWAVE", "path": "a.wav"}
    rows = read(
        parquet(
            image=[{"bytes": A.data, "path": None}, None],
            several=[[{"bytes": B.data, "path": "b.jpg"}, {"bytes": C.data, "path": None}], []],
            raw=[C.data, A.data],
            audio=[audio, audio],
        )
    )
    assert [[row[name] for name in ("image", "several", "raw")] for row in rows] == [
        [named(A), [named(B), named(C)], named(C)],
        [None, [], named(A)],
    ]
    assert rows[0]["audio"]["path"] == "a.wav"
    assert [each.data for each in images_in(rows[0])] == [A.data, B.data, C.data, C.data]


def test_each_dialect_of_message_gives_the_same_reference_and_text_stays_text():
    data = base64.b64encode(A.data).decode()
    parts = [
        {"type": "image_url", "image_url": {"url": A.url, "detail": "low"}},
        {"type": "input_image", "image_url": A.url},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
        {"type": "image", "image": A.url},
    ]
    kept = [{"type": "text", "text": A.url}, {"type": "image"}]
    said = {"role": "assistant", "content": A.url}
    text = {"svg": "data:image/svg+xml;base64,PHN2Zy8+", "url": "http://localhost/a.png", "name": '["a.png"]'}
    (row,) = read(jsonl({"messages": [{"role": "user", "content": parts + kept}, said], **text}))
    assert row == {"messages": [{"role": "user", "content": [named(A)] * 4 + kept}, said], **text}


@pytest.mark.parametrize("cell", ['"[""{}"", ""{}""]"', "\"['{}', '{}']\""])
def test_a_csv_cell_may_list_several(cell):
    table = f"file_names,label\n{cell.format('a.png', 'b.jpg')},1\n"
    (row,) = read({"metadata.csv": table, "a.png": A.data, "b.jpg": B.data})
    assert row == {"file_names": [named(A), named(B)], "label": "1"}


def test_names_are_found_as_windows_and_macos_write_them():
    table = "file_name,question\nimages\\A.PNG,What is in a.png\n./café.jpg ,b\n,c\n"
    files = {"images/a.png": A.data, unicodedata.normalize("NFD", "café.jpg"): B.data}
    packed = {
        f"set/{name}": each for name, each in {"metadata.csv": table, "info.json": "{}", **files}.items()
    }
    packed["__MACOSX/set/._metadata.csv"] = "junk"
    beside = zipped({f"folder/{name}": each for name, each in files.items()})
    for rows in (read(packed), read(table.encode(), images=beside)):
        assert [row["file_name"] for row in rows] == [named(A), named(B), ""]
        assert rows[0]["question"] == "What is in a.png"


def test_folders_are_labels_and_splits_are_not_mixed():
    assert read({"pets/cat/1.png": A.data, "pets/dog/1.jpg": B.data}) == [
        {"image": named(A), "label": "cat"},
        {"image": named(B), "label": "dog"},
    ]
    splits = {"train/metadata.csv": "file_name\n1.png", "test/metadata.csv": "file_name\n1.png"}
    splits |= {"train/1.png": A.data, "test/1.png": B.data}
    assert read(splits, sheet="test/metadata.csv") == [{"file_name": named(B)}]
    with pytest.raises(InvalidInput, match=r"sheet: .* test/metadata.csv, train/metadata.csv"):
        read(splits)
    with pytest.raises(InvalidInput, match="each split by itself"):
        read({"train/cat/1.png": A.data, "test/cat/1.png": B.data})


def second(content):
    return {"t.csv": "id,picture\n1,a.png\n2,b.png\n", "a.png": A.data} | (
        {"b.png": content} if content else {}
    )


REFUSED = {
    "cut short": (second(A.data[:-20]), "'b.png': the image is broken"),
    "another format": (second(encoded((4, 4), "GIF")), "no PNG, JPEG or WebP"),
    "missing": (second(None), "there is no file 'b.png'"),
    "pixels": (second(encoded((8000, 8000), "PNG")), "limit is 50,000,000"),
    "bytes": (second(A.data + bytes(20 * 2**20)), "limit of 20 MiB"),
    "base64": (jsonl({"picture": A.url}, {"picture": "data:image/png;base64,!!"}), "not valid base64"),
    "url": ({"t.csv": "picture\na.png\nhttp://localhost/b.png", "a.png": A.data}, "never fetched"),
    "parquet": (parquet(picture=[{"bytes": each, "path": None} for each in (A.data, b"junk")]), "no PNG"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_image_is_refused_with_its_row(case):
    content, cause = REFUSED[case]
    with pytest.raises(InvalidInput, match=rf"row 2 \(index 1\), column 'picture': .*{cause}") as raised:
        read(content)
    assert isinstance(raised.value, TooLarge) == ("limit" in cause)


def test_text_that_holds_some_images_loads_as_it_was_written():
    gif = encoded((4, 4), "GIF")
    mislabelled = f"data:image/png;base64,{base64.b64encode(gif).decode()}"
    columns = {
        "favicon": [A.url, "data:image/png;base64,!!"],
        "icon": [A.url, mislabelled.replace("png", "gif", 1)],
        "image": [A.url, mislabelled],
        "image_url": [A.url, "http://localhost/b.png"],
        "prompt": [A.url[:99], "Hello"],
        "page": [{"src": A.url}, {"src": "/b.png"}],
        "scraped": [json.dumps({"icon": A.url}), ""],
    }
    rows = [{name: cells[index] for name, cells in columns.items()} for index in range(2)]
    found = read(jsonl(rows[0] | {"scan": B.url}, rows[1] | {"scan": ""}))
    assert found == [rows[0] | {"scan": named(B)}, rows[1] | {"scan": ""}]
    photos = parquet(photo=[{"bytes": A.data, "path": "a.png"}, {"bytes": gif, "path": "b.gif"}])
    assert [row["photo"]["path"] for row in read(photos)] == ["a.png", "b.gif"]


def test_images_that_no_row_names_are_not_dropped_in_silence():
    with pytest.raises(InvalidInput, match=r"no row names any .* 'a.png'"):
        read({"t.csv": "picture\nelsewhere/a.png\n", "a.png": A.data})


def test_an_image_is_stored_once_and_goes_with_splits_and_downloads(api, monkeypatch):
    images = SimpleUploadedFile(
        "i.zip", zipped({"a.png": A.data, "b.jpg": B.data, "copy.png": A.data}).read()
    )
    table = b"question,picture\nWhich?,a.png\nWhich?,b.jpg\nWhich?,copy.png\n"
    path = f"datasets/{api.upload(table, images=images).json()['id']}"
    assert StoredImage.objects.count() == 2
    assert [row["data"]["picture"] for row in api.results(f"{path}/rows/")] == [A.url, B.url, A.url]
    monkeypatch.setattr("webapp.environments.api.MAX_BYTES", len(A.url + B.url))
    page = api.get(f"{path}/rows/").json()
    assert [[row["index"] for row in each["results"]] for each in (page, api.get(page["next"]).json())] == [
        [0, 1],
        [2],
    ]
    assert api.get(f"images/{B.sha256}/").content == B.data
    # The same question about another image is another task.
    assert [match["rows"] for match in api.get(f"{path}/duplicates/").json()["matches"]] == [[0, 2]]
    split = api.create(f"{path}/split/", size=1)
    used = [
        Dataset.objects.get(pk=split[part]["id"]).images.get().image.sha256
        for part in ("training", "held_out")
    ]
    assert used == [A.sha256, B.sha256]
    unknown = api.upload(jsonl({"picture": named(A)}, {"picture": named(C)}))
    assert unknown.status_code == 400 and "row 2" in unknown.text and Dataset.objects.count() == 3


def test_the_same_upload_is_stored_once(api):
    def upload(content=b"a\n1\n", **fields):
        answer = api.upload(content, **fields)
        assert answer.status_code == 201
        return answer.json()["id"], answer.json()["name"], answer.json()["reused"]

    first, *_ = upload()
    assert upload() == upload(name="other", reuse=True) == (first, "rows", True)
    elsewhere = api.create("projects/", name="elsewhere")["id"]
    new = [
        upload(name="other"),
        upload(reuse=False),
        upload(b"a\n2\n"),
        upload(project=elsewhere, reuse=True),
    ]
    assert len({first, *(id_ for id_, *_ in new)}) == 5 and not any(reused for *_, reused in new)
