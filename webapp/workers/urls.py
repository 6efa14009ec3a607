from django.urls import path
from rest_framework.routers import SimpleRouter

from webapp.workers import views
from webapp.workers.api import Workers

router = SimpleRouter(use_regex_path=False)
router.register("workers", Workers)

pages = [path("workers/", views.worker_list, name="workers")]
api = router.urls
