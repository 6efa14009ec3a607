from django.urls import path

from webapp.api.generics import routes_of
from webapp.serving import views
from webapp.serving.api import openai
from webapp.serving.api.endpoints import Endpoints

pages = [path("checkpoints/<int:pk>/playground/", views.playground, name="playground")]
api = [
    *routes_of({"endpoints": Endpoints}),
    path("endpoints/<int:pk>/v1/models", openai.Models.as_view()),
    *(
        path(f"endpoints/<int:pk>/v1/{route}", openai.Generate.as_view(route=route))
        for route in ("chat/completions", "responses")
    ),
]
