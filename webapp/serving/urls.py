from django.urls import path

from webapp.api.generics import routes_of
from webapp.serving import views
from webapp.serving.api import Endpoints, Generate, Models

pages = [path("checkpoints/<int:pk>/playground/", views.playground, name="playground")]
api = [
    *routes_of({"endpoints": Endpoints}),
    path("endpoints/<int:pk>/v1/models", Models.as_view()),
    *(
        path(f"endpoints/<int:pk>/v1/{route}", Generate.as_view(route=route))
        for route in ("chat/completions", "responses")
    ),
]
