from django.urls import path

from webapp.api.generics import routes_of
from webapp.automation import views
from webapp.automation.api import Deliveries, LaunchKeys, Webhooks

pages = [
    path("webhooks/", views.webhooks, name="webhooks"),
    path("webhooks/<int:pk>/", views.webhook, name="webhook"),
    path("webhooks/<int:pk>/switch/", views.switch, name="webhook-switch"),
    path("webhooks/<int:pk>/secret/", views.replace_secret, name="webhook-secret"),
    path("webhooks/<int:pk>/test/", views.send_test, name="webhook-test"),
    path("webhooks/<int:pk>/delete/", views.delete, name="webhook-delete"),
    path("webhooks/deliveries/<int:pk>/resend/", views.send_again, name="webhook-resend"),
]
api = routes_of({"launch-keys": LaunchKeys, "webhooks": Webhooks, "webhook-deliveries": Deliveries})
