from django.urls import path

from webapp.images import api as rest
from webapp.images import views

pages = [
    path("images/<str:sha256>/", views.image, name="image"),
    path("images/<str:sha256>/thumbnail/", views.image, {"thumbnail": True}, name="thumbnail"),
]
api = [
    path("images/<str:sha256>/", rest.ImageFile.as_view(), name="image"),
    path("images/<str:sha256>/thumbnail/", rest.Thumbnail.as_view(), name="thumbnail"),
]
