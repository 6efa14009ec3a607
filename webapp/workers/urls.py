from django.urls import path

from webapp.api.generics import routes_of
from webapp.workers import views
from webapp.workers.api import Workers

pages = [path("workers/", views.worker_list, name="workers")]
api = routes_of({"workers": Workers})
