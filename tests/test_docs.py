import re
from pathlib import Path

import pytest
import yaml

from docs.generate import pages
from rollouts.environment import EnvironmentSpec
from tests.support.families import FAMILIES
from trainer.config import RunConfig
from webapp.insights.ledger import FATES

ROOT = Path(__file__).parent.parent
MANUAL = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
TERMS_OF_THE_FIELD = [
    "off-policy",
    "inference",
    "KV cache",
    "weight sync",
    "dynamic sampling",
    "multi-turn",
    "multi-GPU",
    "fine-tuning",
    "VRAM",
    "gradient accumulation",
    "KL penalty",
]


def test_the_reference_pages_are_current():
    assert {path: path.read_text() for path in pages()} == pages(), "Run `make docs`."


@pytest.mark.parametrize("page", MANUAL, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", ["README.md", "docs/from-trl.md"])
def test_the_run_file_is_valid(page):
    run_file = yaml.safe_load(re.findall(r"```yaml\n(.*?)```", (ROOT / page).read_text(), re.S)[0])
    RunConfig.model_validate(run_file["config"])
    EnvironmentSpec.model_validate({k: v for k, v in run_file["environment"].items() if "dataset" not in k})


@pytest.mark.parametrize("page", ["choosing-settings.md", "multi-gpu.md"])
def test_the_guides_settings_are_valid(page):
    example = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)[0]
    assert RunConfig.model_validate(yaml.safe_load(example)["config"])


@pytest.mark.parametrize("term", TERMS_OF_THE_FIELD)
def test_a_search_for_a_term_of_the_field_finds_more_than_the_glossary(term):
    texts = [" ".join(page.read_text().lower().split()) for page in MANUAL if page.name != "glossary.md"]
    assert any(term.lower() in text for text in texts)


def test_the_table_of_models_is_the_one_that_is_tested():
    rows = [family.docs_row for family in FAMILIES.values()]
    assert "|---|\n" + "\n".join(rows) + "\n\n" in (ROOT / "docs/models.md").read_text(), "\n".join(rows)


def test_every_fate_of_the_ledger_is_explained():
    section = (ROOT / "docs/watching.md").read_text().split("## Ledger")[1].split("\n## ")[0]
    assert re.findall(r"^\| `(\w+)` \|", section, re.M) == ["fate", *FATES]


def test_the_settings_named_for_users_of_trl_exist():
    schema = RunConfig.model_json_schema()

    def names(node, prefix):
        node = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
        for choice in node.get("anyOf", []) + node.get("oneOf", []):
            yield from names(choice, prefix)
        for name, field in node.get("properties", {}).items():
            yield from (prefix + name, *names(field, f"{prefix}{name}."))

    table = (ROOT / "docs/from-trl.md").read_text().split("## Settings")[1].split("\n## ")[0]
    ours = [line.split("|")[2] for line in table.splitlines() if line.startswith("|")]
    named = set(re.findall(r"`(.*?)`", " ".join(ours)))
    assert len(named) > 30
    assert named <= set(names(schema, ""))


def test_the_readme_leads_to_every_page():
    index = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in index] == []
