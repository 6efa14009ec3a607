from django.apps import AppConfig


class AutomationConfig(AppConfig):
    name = "webapp.automation"

    def ready(self) -> None:
        from webapp.automation.webhooks.makers import stop_webhooks  # Models can be imported only now.
        from webapp.projects.users import access_reduced

        access_reduced.connect(stop_webhooks)
