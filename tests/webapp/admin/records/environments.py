from tests.support.archives import zipped
from webapp.environments.archives import store_archive
from webapp.environments.hub.imports import start_hub_import
from webapp.launching.previews import start_preview


def add_one(owner, run):
    start_hub_import(repository="someone/sums", user=owner)
    start_preview(run.first.revision, model="tiny", max_tokens=8, user=owner)
    store_archive(file=zipped({"hush.txt": str(run.pk)}), user=owner)
