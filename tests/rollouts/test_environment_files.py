"""Who sees which of an environment's files, and with which interpreter."""

import json
from functools import partial

import pytest

from rollouts.environment_files import with_files
from rollouts.errors import CoppiceError
from rollouts.sandbox.archives import read_archive
from rollouts.sandbox.building import built_python
from tests.support.agents import agent
from tests.support.archives import local_index, shop_database, zipped
from tests.support.scripted import play, python_reward

DIGEST = "0" * 64
PACKAGE = """import sqlite3
from pathlib import Path

def query(sql):
    with sqlite3.connect(Path(__file__).parents[2] / "shop.db") as database:
        return database.execute(sql).fetchall()
"""
COUNTS = "SELECT count(*) FROM orders"
REWARD = f"""from pathlib import Path
import shop, tally

def reward():
    assert Path(__file__).with_name("shop.db").exists() and Path("shop.db").exists()
    return shop.query("{COUNTS}")[0][0] * tally.VERSION
"""
TOOLS = "import shop\n\ndef sql(text: str):\n    return shop.query(text)\n"


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """Gives the project, with further files, for any digest. Interpreters are built in the home, as a job's are."""
    monkeypatch.setenv("COPPICE_HOME", str(tmp_path / "home"))
    files = {"src/shop/__init__.py": PACKAGE, "shop.db": shop_database(tmp_path / "shop.db")}
    build = partial(built_python, cache=tmp_path / "home/interpreters/1", secrets={}, report=print)
    return lambda more: partial(with_files, fetch=lambda _: read_archive(zipped(files | more)), build=build)


async def test_agent_verifier_and_reward_share_files_and_an_interpreter(prepare, tmp_path, monkeypatch):
    local_index(tmp_path, monkeypatch)
    tmp_path.chmod(0o755)  # It is mounted, with the home inside it.
    check = "import shop, tally; print(shop.query('SELECT sum(total) FROM orders')[0][0] * tally.VERSION)"
    code = f"""import shop, tally
print(json.dumps([sorted(os.listdir()), os.listdir({str(tmp_path / "home")!r})]))
shop.query(chat("hi"))"""
    verify = {"command": ["python", "check.py"], "files": {"check.py": check}, "score": "last_line"}
    rollouts = await play(
        ["DELETE FROM orders WHERE total = 5", "DELETE FROM orders WHERE total = 9"],
        prepare=prepare({"requirements.txt": "tally", "check.py": check}),
        provider=agent(code, verify=verify, files_archive=DIGEST, sandbox={"mounts": [str(tmp_path)]}),
        rewards=[python_reward(REWARD, name="own")],
        retries=0,
    )
    assert [each.error for each in rollouts] == [None, None]
    scores = sorted([each.scores[name].value for name in ("environment", "own")] for each in rollouts)
    assert scores == [[24, 6], [32, 6]]
    seen = ["agent.py", "requirements.txt", "shop.db", "src", "task.json"]
    assert json.loads(rollouts[0].info["stdout"]) == [seen, ["interpreters"]]


@pytest.mark.parametrize("isolation", [None, {}])
@pytest.mark.parametrize("more", [{}, pytest.param({"requirements.txt": "sqlglot"}, marks=pytest.mark.full)])
async def test_tools_read_the_files_and_cannot_change_them(prepare, isolation, more):
    calls = [{"name": "sql", "arguments": {"text": text}} for text in ("DROP TABLE orders", COUNTS)]
    (rollout,) = await play(
        [*(f"<tool_call>{json.dumps(call)}</tool_call>" for call in calls), "done"],
        size=1,
        prepare=prepare(more),
        files_archive=DIGEST,
        provider={"kind": "tools", "code": "import sqlglot\n" * bool(more) + TOOLS, "isolation": isolation},
    )
    dropped, counted = (each["content"] for each in rollout.messages if each["role"] == "tool")
    assert "readonly database" in dropped and counted == "[[3]]"


async def test_no_job_plays_without_the_files():
    with pytest.raises(CoppiceError, match="does not fetch"):
        await play(["a"], provider=agent("", files_archive=DIGEST))


async def test_a_providers_texts_can_be_imported_but_build_and_shadow_nothing(prepare):
    provider = agent("chat('hi')")
    provider["files"] |= {"requirements.txt": "!", "helper.py": "SCORE = 4", "wave.py": "raise SystemError"}
    reward = python_reward("import helper, wave\ndef reward(): return helper.SCORE")
    assert (await play(["a"], prepare=prepare({}), provider=provider, rewards=[reward]))[0].reward == 4


async def test_a_folder_under_its_own_name_is_importable_and_may_reuse_our_names(
    prepare, tmp_path, monkeypatch
):
    local_index(tmp_path, monkeypatch)
    files = {"app/requirements.txt": "", "app/rollouts/__init__.py": "N = 2", "app/config.py": "N = 3"}
    reward = python_reward("import rollouts, config\ndef reward(): return rollouts.N * config.N")
    assert (await play(["a"], prepare=prepare({}), files=files, rewards=[reward]))[0].reward == 6
