import json
import re

from django.contrib.staticfiles import finders
from django.core.management import call_command

from trainer.config import RunConfig
from trainer.metrics.names import STEP_METRICS


def test_the_schema_is_valid_without_warnings(tmp_path):
    call_command("spectacular", "--validate", "--fail-on-warn", "--file", tmp_path / "schema.yaml")
    assert "/api/v1/runs/{id}/rollouts/" in (tmp_path / "schema.yaml").read_text()


def test_the_schema_embeds_settings_and_metrics(api):
    text = api.get("schema/").content.decode()
    schemas = json.loads(text)["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', text)) <= set(schemas)
    assert {"EvaluationConfig", "EnvironmentSpec"} <= set(schemas)
    assert set(schemas["RunConfig"]["properties"]) == set(RunConfig.model_fields)
    assert set(schemas["Step"]["properties"]) == {"step", *STEP_METRICS}


def test_the_docs_page_needs_nothing_from_elsewhere(api):
    links = re.findall(r'(?:src|href)="([^"]+)"', api.get("docs/").content.decode())
    assert links
    assert all(link.startswith("/static/") and finders.find(link.removeprefix("/static/")) for link in links)


def test_a_browser_is_sent_from_the_docs_to_sign_in(client):
    response = client.get("/api/v1/docs/", headers={"Accept": "text/html"})
    assert response["Location"] == "/sign-in/?next=/api/v1/docs/"
