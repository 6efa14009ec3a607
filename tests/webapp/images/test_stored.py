import base64
import csv
import io
import json
import re
import threading

import pytest
from asgiref.sync import async_to_sync
from django.db import connection, transaction
from PIL import Image as Pillow

from rollouts import types
from rollouts.image_tokens import image_ids
from rollouts.images.image import Image
from rollouts.images.references import Reference
from tests.webapp.images.support import picture
from tests.webapp.projects.conftest import person
from webapp.accounts.models import Project
from webapp.curation.saved_searches import save_search
from webapp.environments.models import DatasetImage
from webapp.execution.postgres.retention import delete_some_old_rollouts
from webapp.images.models import StoredImage
from webapp.images.store import free_unused_images, hold_images
from webapp.runs.models import Run
from webapp.trajectories.models import Call, Group
from webapp.trajectories.records import load_groups, save_rollouts

A, B = picture(1), picture(2, "JPEG")
REPLY = {"role": "assistant", "content": "Seen."}


def played(later):
    """An image of two tiles in the prompt, and another from a tool."""
    asked = {"role": "user", "content": [Reference(A), {"type": "text", "text": "Which?"}]}
    result = {"role": "tool", "content": [{"type": "text", "text": "Now:"}, Reference(later)]}
    ids = [1, *image_ids(A.sha256, 9, 2), 8, *image_ids(A.sha256, 9, 2, row=2), 2]
    first = types.Call(ids, [3], [-0.5], [0], messages=[asked, REPLY], images={A.sha256: A})
    second = types.Call([*first.ids, *image_ids(later.sha256, 9, 3)], [9], [-1.0], [0], parent=0)
    second.messages, second.images = [result, REPLY], {A.sha256: A, later.sha256: later}
    return types.Rollout([first, second], [asked, REPLY, result, REPLY], "Seen.", reward=1.0)


def store(run, step, later):
    group = Group.objects.create(
        run=run, attempt=1, status="trained", version=0, environment=run.first, task=1, step=step
    )
    return save_rollouts([(group.pk, types.Group(1, [played(later), played(later)]))])[0]


def body(response):
    async def read():
        return b"".join([chunk async for chunk in response.streaming_content])

    return async_to_sync(read)().decode("utf-8-sig")


def thumbnails(page):
    return re.findall(r'src="/images/(\w+)/thumbnail/"', page.text)


def test_the_learner_gets_back_the_ids_and_images_that_were_sampled(run, store_group, api):
    row = store(run, 1, B)
    (group,) = load_groups([row.group_id])
    assert group.rollouts[0].calls == played(B).calls and StoredImage.objects.count() == 2
    assert [[each.data for each in call.images.values()] for call in group.rollouts[1].calls] == [
        [A.data],
        [A.data, B.data],
    ]
    call = api.get(f"rollouts/{row.pk}/").json()["calls"][1]
    assert call["prompt_ids"] == [1, 9, 9, 8, 9, 9, 2, 3, 9, 9, 9]
    assert call["image_spans"][2] == {"start": 8, "length": 3, "row": 0, "sha256": B.sha256}
    (text,) = store_group([1.0])
    assert Call.objects.filter(rollout=text, image_spans__isnull=True).count() == 2


def test_pages_show_each_image_where_it_stood(run, browser):
    row, both = store(run, 1, B), [A.sha256, B.sha256]
    other = store(run, 1, picture(3))
    for path in (
        f"/rollouts/{row.pk}/",
        f"/groups/{row.group_id}/",
        f"/admin/trajectories/rollout/{row.pk}/change/",
    ):
        page = browser.get(path)
        assert thumbnails(page) == both and page.text.index("Which?") < page.text.index(f"/{B.sha256}/"), path
    assert thumbnails(browser.get(f"/runs/{run.pk}/rollouts/?step=1")) == [A.sha256] * 2
    found = browser.get(f"/runs/{run.pk}/search/", {"image": B.sha256[:12]})
    assert thumbnails(found) == both * 2 and f"/rollouts/{other.pk}/" not in found.text
    tokens = browser.get(f"/rollouts/{row.pk}/tokens/")
    assert thumbnails(tokens) == both
    # The last is the placeholder, sampled as an ordinary token.
    shown = [(each["id"], each["count"], each["image"]) for each in tokens.context["details"]["tokens"]]
    assert shown == [
        (1, 1, None),
        (9, 5, A.sha256),
        (2, 1, None),
        (3, 1, None),
        (9, 3, B.sha256),
        (9, 1, None),
    ]


def test_exports_and_demonstrations_keep_their_images(run, api, owner):
    store(run, 1, B)
    path = f"runs/{run.pk}/rollouts/export/"
    url = json.loads(body(api.get(path)).splitlines()[0])["messages"][2]["content"][1]["image_url"]["url"]
    assert url == f"data:image/jpeg;base64,{base64.b64encode(B.data).decode()}"
    assert "base64" not in body(api.get(path, {"images": "false"}))
    rows = csv.DictReader(io.StringIO(body(api.get(path, {"format": "csv"}))))
    assert next(rows)["prompt"] == f"[image {A.sha256}]\nWhich?"

    saved = save_search(run.first.revision.environment, search={}, user=owner).dataset
    run.rollouts.all().delete()
    assert free_unused_images(run.project_id) == 0 and saved.image_columns == ["messages"]
    elsewhere = api.create("projects/", name="elsewhere")["id"]
    copy = api.upload(body(api.get(f"datasets/{saved.pk}/download/")).encode(), project=elsewhere).json()[
        "id"
    ]
    assert api.results(f"datasets/{copy}/rows/") == api.results(f"datasets/{saved.pk}/rows/")
    assert StoredImage.objects.filter(project=elsewhere).count() == 2


def test_only_the_projects_members_are_served_an_image(run, client):
    exif = Pillow.Exif()
    exif[0x0112] = 6
    Pillow.new("RGBA", (1000, 500)).save(content := io.BytesIO(), "PNG", exif=exif)
    image = Image.from_bytes(content.getvalue())
    hold_images(run.project_id, [], [image])
    viewer = person("viewer", {run.project: "viewer"})
    outsider = person("outsider", {Project.objects.create(name="elsewhere"): "owner"})
    small = Pillow.open(io.BytesIO(viewer.page.get(f"/images/{image.sha256}/thumbnail/").content))
    assert (small.size, small.convert("RGB").getpixel((5, 5))) == ((160, 320), (255, 255, 255))
    for path in (f"images/{image.sha256}/", f"images/{image.sha256}/thumbnail/"):
        assert viewer.api.get(path).content == viewer.page.get(f"/{path}").content
        assert "private" in viewer.api.get(path)["Cache-Control"]
        answers = [outsider.api.get(path), outsider.page.get(f"/{path}"), client.get(f"/api/v1/{path}")]
        assert [each.status_code for each in answers] == [404, 404, 401]
    assert viewer.api.get("images/%00/").status_code == 404


def test_keep_rollouts_frees_their_images_and_pages_say_what_went(run, browser, api):
    old = store(run, 1, B)
    store(run, 2, kept := picture(3))
    Run.objects.update(step=2, config={**run.config, "keep_rollouts": 1})
    assert "have been deleted" not in browser.get(f"/runs/{run.pk}/search/").text
    assert delete_some_old_rollouts(run.pk, saved_step=2)
    assert set(StoredImage.objects.values_list("sha256", flat=True)) == {A.sha256, kept.sha256}
    for path in ("rollouts/?step=1", "search/?text=seen", "tasks/1/"):
        assert "up to step 1 have been deleted" in browser.get(f"/runs/{run.pk}/{path}").text, path
    assert "have been deleted" in browser.get(f"/groups/{old.group_id}/").text
    assert "have been deleted" not in browser.get(f"/runs/{run.pk}/rollouts/?step=2").text
    assert api.get(f"runs/{run.pk}/rollouts/curve/", {"text": "seen"}).json()["deleted_through"] == 1


@pytest.mark.django_db(transaction=True)
def test_an_image_is_not_freed_under_a_writer_that_has_found_it(questions):
    hold_images(questions.project_id, [], [A, B])
    freed = []

    def free():
        freed.append(free_unused_images(questions.project_id))
        connection.close()

    with transaction.atomic():
        held = hold_images(questions.project_id, [A.sha256])
        (thread := threading.Thread(target=free)).start()
        thread.join(30)
        DatasetImage.objects.create(dataset=questions, image_id=held[A.sha256])
    assert freed == [1] and StoredImage.objects.get().sha256 == A.sha256
