from collections.abc import Mapping
from typing import Any, Self

from django.http import QueryDict

from webapp.automation.models import Topic, Webhook
from webapp.pages.schema_forms import Input
from webapp.projects.choice import ProjectChoice
from webapp.projects.models import Role
from webapp.projects.scope import Visit, current_visit


class WebhookForm:
    def __init__(self, name: str = "", url: str = "", project: str = "", events: Any = Topic.values) -> None:
        is_administrator = (current_visit() or Visit()).is_administrator
        self._choice = ProjectChoice(project, Role.OWNER, blank="Every project" if is_administrator else "")
        self.name = Input(name="name", label="Name", text=name, required=True)
        self.project = self._choice.input
        self.project.label = "Runs of"
        self.url = Input(name="url", label="URL", text=url, required=True)
        self.events = Input(name="events", label="Send a message when")
        self.topics = [(topic, topic.value in events) for topic in Topic]
        self.has_problems = False

    @classmethod
    def typed(cls, data: QueryDict) -> Self:
        return cls(data.get("name", ""), data.get("url", ""), data.get("project", ""), data.getlist("events"))

    @classmethod
    def of(cls, webhook: Webhook) -> Self:
        return cls(**cls.texts_of(webhook))

    @staticmethod
    def texts_of(webhook: Webhook) -> dict[str, Any]:
        project = str(webhook.project_id or "")
        return {"name": webhook.name, "url": webhook.url, "project": project, "events": webhook.events}

    def texts(self) -> dict[str, Any]:
        return self.values() | {"project": self.project.text}

    def values(self) -> dict[str, Any]:
        return {
            "name": self.name.text,
            "url": self.url.text,
            "project": self._choice.chosen(),
            "events": [topic.value for topic, is_chosen in self.topics if is_chosen],
        }

    def add_problems(self, problems: Mapping[str, str]) -> None:
        self.has_problems = True
        for name, problem in problems.items():
            getattr(self, name).problems.append(problem)
