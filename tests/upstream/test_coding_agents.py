"""Real coding agents fix a bug in the sandbox. The gateway is real, and the model's replies are scripted."""

import json
import platform
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from rollouts.traces import traces
from tests.support.scripted import TOKENIZER
from tests.upstream.agents import CONTEXT, calling, sampled_ids, shown_before, solve, trained_ids
from tests.upstream.environments import INSTALL_SECONDS, cached, upstream_python

pytestmark = [pytest.mark.full, pytest.mark.timeout(INSTALL_SECONDS)]

# Each agent's own package only picks one of these builds, after fetching every variant of it.
LINUX = f"linux-{'arm64' if platform.machine() == 'aarch64' else 'x64'}"
DOCS = Path(__file__).parents[2] / "docs" / "coding-agents.md"
FILES = {"maths.py": "def add(a, b):\n    return a - b\n"}
HIDDEN_TEST = {
    "command": ["python", "test_maths.py"],
    "files": {"test_maths.py": "from maths import add\nassert add(2, 3) == 5"},
}
TASK = {"files": FILES, "verify": HIDDEN_TEST}
FIX = "test ! -e test_maths.py && sed -i 's/a - b/a + b/' maths.py"


def npm_package(package, version):
    def build(folder):
        options = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier", "--prefix", folder]
        subprocess.run(
            ["npm", "install", *options, f"{package}@{version}"], check=True, timeout=INSTALL_SECONDS
        )

    return cached(package.rpartition("/")[2], (package, version), build) / "node_modules" / package


def documented(heading, folder):
    """The provider's settings under a heading of the docs, for a program that is installed in `folder`."""
    settings = re.search(rf"^## {heading}.*?```yaml\n(.*?)```", DOCS.read_text(), re.M | re.S)[1]
    return TASK | yaml.safe_load(re.sub(r"/opt/[\w-]+", str(folder), settings))["provider"]


@pytest.fixture(scope="module")
def codex():
    [folder] = (npm_package("@openai/codex", f"0.177.4-{LINUX}") / "vendor").iterdir()
    return documented("Codex CLI", folder)


@pytest.fixture(scope="module")
def claude_code():
    return documented("Claude Code", npm_package(f"@anthropic-ai/claude-code-{LINUX}", "2.1.358"))


@pytest.fixture(scope="module")
def opencode():
    folder = npm_package(f"opencode-{LINUX}", "1.18.33") / "bin"
    server = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": "${OPENAI_BASE_URL}", "apiKey": "${OPENAI_API_KEY}"},
        "models": {"policy": {"limit": {"context": 50_000, "output": 1000}}},
    }
    config = {"model": "coppice/policy", "provider": {"coppice": server}, "enabled_providers": ["coppice"]}
    config |= {"share": "disabled", "autoupdate": False, "permission": "allow"}
    off = ("AUTOUPDATE", "SHARE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
    return TASK | {
        "command": ["sh", "-c", 'exec opencode run < "$COPPICE_PROMPT_FILE"'],
        "env": {f"OPENCODE_DISABLE_{each}": "1" for each in off}
        | {
            "PATH": f"{folder}:$PATH",
            "OPENCODE_CONFIG_CONTENT": json.dumps(config),
            "npm_config_offline": "true",
        },
        "sandbox": {"mounts": [str(folder)]},
    }


@pytest.fixture(scope="module")
def mini_swe_agent():
    python = upstream_python("mini-swe-agent", "mini-swe-agent==2.4.6")
    # The sandbox cannot write bytecode there, and would compile LiteLLM for every rollout.
    compile_all = [python, "-m", "compileall", "-qq", python.parents[1] / "lib"]
    subprocess.run(compile_all, check=False, timeout=INSTALL_SECONDS)
    script = (
        'exec mini --yolo --exit-immediately -m "openai/$OPENAI_MODEL" -t "$(cat "$COPPICE_PROMPT_FILE")"'
    )
    return TASK | {
        "command": ["sh", "-c", script],
        "env": {
            "MSWEA_CONFIGURED": "1",
            "MSWEA_COST_TRACKING": "ignore_errors",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        },
        "sandbox": {"python": str(python)},
    }


def bash(command):
    return calling("bash", command=command)


@pytest.mark.parametrize("filtered", [False, True])
async def test_opencode_with_a_title_and_a_compaction(opencode, filtered):
    title, summary = "Fixing add", "So far: maths.py subtracts."
    # The long output takes the history past opencode's limit, which it learns from the usage that we report.
    turns = iter([bash("cat maths.py; python -c \"print('z' * 30000)\""), bash("ls"), bash(FIX), "Fixed."])

    def script(prompt):
        if "title generator" in prompt:
            return title
        return next(turns) if "<tool_call>" in prompt.partition("<|im_end|>")[0] else summary

    rollout, replies = await solve(opencode, script, train_calls={"need_tools": filtered})
    assert len(replies) == len(rollout.calls) == 6 and {title, summary} < set(replies)
    assert sorted(map(len, traces(rollout.calls))) == [1, 1, 2, 2]
    assert trained_ids(rollout) == sampled_ids(set(replies) - ({title, summary} if filtered else set()))


async def test_mini_swe_agent_with_a_turn_that_it_drops(mini_swe_agent):
    dropped = "I forgot to call the tool."
    turns = [bash("cat maths.py"), dropped, bash(FIX), bash("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")]
    rollout, replies = await solve(mini_swe_agent, turns)
    assert replies == turns and dropped not in TOKENIZER.decode(rollout.calls[-1].prompt_ids)
    assert [call.parent for call in rollout.calls] == [None, 0, 0, 2]
    assert trained_ids(rollout) == sampled_ids(turns)


def as_model(agent, name):
    """Codex chooses its tools by the model's name."""
    return {**agent, "env": {**agent["env"], "OPENAI_MODEL": name}}


async def in_one_trace(agent, turns):
    rollout, replies = await solve(agent, turns)
    assert replies == turns and traces(rollout.calls) == [list(range(len(turns)))]
    assert trained_ids(rollout) == sampled_ids(turns)
    return rollout


async def test_codex_with_a_tool_in_a_namespace(codex):
    rollout = await in_one_trace(
        codex, [calling("goals__get_goal"), calling("exec_command", cmd=FIX), "Fixed."]
    )
    assert '"name": "goals__get_goal"' in shown_before(rollout, 0) and '"goal":null' in shown_before(
        rollout, 1
    )


async def test_codex_with_a_tool_search_and_a_freeform_patch(codex):
    patch = (
        "*** Begin Patch\n*** Update File: maths.py\n@@\n-    return a - b\n+    return a + b\n*** End Patch"
    )
    search = [calling("tool_search", query="goal"), calling("goals__get_goal")]
    rollout = await in_one_trace(
        as_model(codex, "gpt-5.5"), [*search, calling("apply_patch", input=patch), "Fixed."]
    )
    assert ["goals__get_goal" in shown_before(rollout, index) for index in (0, 1)] == [False, True]
    assert '"goal":null' in shown_before(rollout, 2)


async def test_codex_in_code_mode_with_a_subagent(codex):
    main = [
        calling("collaboration__spawn_agent", message="Mend it.", task_name="mender", fork_turns="none"),
        calling("collaboration__wait_agent", timeout_ms=60_000),
        "Fixed.",
    ]
    helper = [calling("exec", input=f"await tools.exec_command({json.dumps({'cmd': FIX})})"), "Mended."]
    mains, helpers = iter(main), iter(helper)
    rollout, _ = await solve(
        as_model(codex, "gpt-6.2-sol"),
        lambda prompt: next(helpers if "Payload:\n\nMend it." in prompt else mains),
    )
    assert sorted(map(len, traces(rollout.calls))) == [2, 3] and "Mended." in shown_before(rollout, -1)
    assert trained_ids(rollout) == sampled_ids(main + helper)


async def test_claude_code_with_an_edit_and_a_deferred_tool(claude_code):
    file = {"file_path": "/sandbox/work/maths.py"}
    turns = [
        calling("Read", **file),
        calling("Edit", **file, old_string="a - b", new_string="a + b"),
        calling("ToolSearch", query="select:CronList"),
        calling("CronList"),
        "Fixed.",
    ]
    rollout = await in_one_trace(claude_code, turns)
    assert ['"name": "CronList"' in shown_before(rollout, index) for index in (0, 3)] == [False, True]
    assert json.loads(rollout.info["stdout"])["modelUsage"]["policy"]["contextWindow"] == CONTEXT
