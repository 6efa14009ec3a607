from django.urls import path
from rest_framework.routers import SimpleRouter

from webapp.serving import views
from webapp.serving.api import openai
from webapp.serving.api.endpoints import Endpoints

router = SimpleRouter(use_regex_path=False)
router.register("endpoints", Endpoints)

pages = [path("checkpoints/<int:pk>/playground/", views.playground, name="playground")]
api = [
    *router.urls,
    path("endpoints/<int:pk>/v1/models", openai.Models.as_view()),
    *(
        path(f"endpoints/<int:pk>/v1/{route}", openai.Generate.as_view(route=route))
        for route in ("chat/completions", "responses")
    ),
]
