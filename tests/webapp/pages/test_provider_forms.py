import pytest

from rollouts.providers.registry import BUILT_IN
from tests.webapp.pages.html_forms import fields_of
from webapp.environments.models import ConnectionTest, Environment
from webapp.environments.services import Draft, create_environment

AWKWARD_PROVIDERS = [
    {
        "kind": "command",
        "command": ["python", "-c", "print('a b')\nprint(2)", ""],
        "files": {"src/agent.py": "\n  pass\n</textarea>", "0.key": "", "items": "x"},
        "env": {"EMPTY": "", "URL": " ${OPENAI_BASE_URL}"},
        "verify": {"command": ["sh", "-c", "test -e 'a b'"], "files": {"check.sh": "exit 0"}},
        "sandbox": {"mounts": ["/opt/a b ", "/opt/c"], "network": True},
    },
    {"kind": "reasoning_gym", "generator": "chain_sum", "options": {"max_terms": 3, "more": None}},
    {"kind": "openenv", "url": "http://127.0.0.1:1", "reset": {"level": [1]}, "mode": "step"},
    {
        "kind": "openreward",
        "url": "http://127.0.0.1:1",
        "default_reward": None,
        "session_secrets": ["A", "B"],
    },
    {"kind": "openenv_harness", "factory": "games:Locks", "factory_options": {"size": 3}, "mounts": ["/opt"]},
    {"kind": "nemo_gym", "agent_urls": {"math.agent": "http://127.0.0.1:1"}, "gateway_key_secret": "KEY"},
    {"kind": "tools", "code": "def add(a):\n    return a\n", "isolation": {}},
]


def edit(client, environment, suffix="", **typed):
    path = f"/environments/{environment.pk}/edit/"
    return client.post(path + suffix, fields_of(client.get(path)) | typed, follow=True)


@pytest.mark.parametrize("provider", AWKWARD_PROVIDERS, ids=lambda provider: provider["kind"])
def test_a_providers_settings_survive_the_edit_form(browser, questions, owner, provider):
    spec = {"provider": provider, "prompt": {"user": "{{ text }}"}}
    environment = create_environment(Draft(name="any", dataset=questions, spec=spec), user=owner)
    assert "Saved as revision 1" in edit(browser, environment).text


def test_the_form_offers_every_provider_before_there_is_a_dataset(browser, owner):
    page = browser.get("/environments/new/")
    assert all(f'data-tags="{each.model_fields["kind"].default}"' in page.text for each in BUILT_IN)
    typed = {"name": "sums", "provider.kind": "reasoning_gym", "provider.generator": "chain_sum"}
    assert "The provider's tasks" in browser.post("/environments/new/", typed, follow=True).text
    assert 'id="dataset-problems"' in browser.post("/environments/new/", {"name": "bare"}).text


@pytest.mark.parametrize(
    ("typed", "problem"),
    [
        ({"provider.command": "sh -c 'oops"}, 'provider.command-problems"><p>No closing quotation'),
        (
            {"provider.files.3.key": "a", "provider.files.5.key": "a"},
            '5.value-problems"><p>This name is given',
        ),
        ({"provider.files.0.value": "pass"}, '0.value-problems"><p>Give this a name'),
        ({"provider.files.0.key": "../a"}, 'provider.files-problems"><p>&#x27;../a&#x27; is not'),
    ],
)
def test_a_mistake_in_a_command_stands_at_its_field(browser, questions, typed, problem):
    base = {"name": "a", "dataset": questions.pk, "provider.kind": "command", "provider.command": "true"}
    assert problem in browser.post("/environments/new/", base | typed).text


def test_secrets_are_added_kept_and_deleted_without_coming_back(browser, routing):
    secret = {"secrets.0.name": "KEY", "secrets.0.value": " open\r\nsesame\r\n"}
    refused = edit(browser, routing, retries="many", **secret)
    assert refused.status_code == 400 and "sesame" not in refused.text
    again = browser.post(refused.request["PATH_INFO"], fields_of(refused) | {"retries": ""})
    assert 'secrets.0.value-problems"><p>A value needs 8' in again.text

    pages = [
        edit(browser, routing, **secret),
        browser.get(refused.request["PATH_INFO"]),
        edit(browser, routing),
    ]
    assert all("<code>KEY</code>" in page.text and "sesame" not in page.text for page in pages)
    assert Environment.objects.get().secret_values() == {"KEY": "open\nsesame"}
    edit(browser, routing, **{"delete_secret.KEY": "on"})
    assert Environment.objects.get().secret_names == []


def test_the_form_is_tested_as_it_stands(browser, routing):
    assert "retries: " in edit(browser, routing, "test/", retries="many").text
    assert "Waiting for a worker" in edit(browser, routing, "test/", retries="7").text
    test = ConnectionTest.objects.get()
    assert (test.spec["retries"], Environment.objects.get().revision.number) == (7, 1)
    ConnectionTest.objects.update(status="failed", error="<b>Refused</b>\nby the server")
    page = browser.get(f"/connection-tests/{test.pk}/").text
    assert "<strong>&lt;b&gt;Refused&lt;/b&gt;</strong>" in page and "hx-get" not in page
