from django.urls import URLPattern, path

from webapp.claims.api import Claims, Finish, Renew

pages: list[URLPattern] = []
api = [
    path("runs/<int:pk>/claims/", Claims.as_view()),
    path("claims/<str:claim>/finish/", Finish.as_view()),
    path("claims/<str:claim>/renew/", Renew.as_view()),
]
