"""Real coding agents fix a bug in the sandbox. The gateway is real, and the model's replies are scripted."""

import json
import platform
import subprocess

import pytest

from rollouts.schema import parse
from rollouts.traces import traces
from rollouts.types import Group, Rollout
from tests.support.scripted import TOKENIZER, play, scripted_sampler
from tests.upstream.environments import INSTALL_SECONDS, cached, upstream_python
from trainer.algorithm.batch import make_batch
from trainer.algorithm.packing import pack_samples
from trainer.config import RunConfig

pytestmark = [pytest.mark.full, pytest.mark.timeout(INSTALL_SECONDS)]

# The package `opencode-ai` only picks one of these, after fetching every variant of it.
OPENCODE = f"opencode-linux-{'arm64' if platform.machine() == 'aarch64' else 'x64'}"
OPENCODE_VERSION = "1.18.33"
CONTEXT = 100_000
FILES = {"maths.py": "def add(a, b):\n    return a - b\n"}
HIDDEN_TEST = {
    "command": ["python", "test_maths.py"],
    "files": {"test_maths.py": "from maths import add\nassert add(2, 3) == 5"},
}
FIX = "test ! -e test_maths.py && sed -i 's/a - b/a + b/' maths.py"


@pytest.fixture(scope="module")
def opencode():
    def build(folder):
        options = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier", "--prefix", folder]
        command = ["npm", "install", *options, f"{OPENCODE}@{OPENCODE_VERSION}"]
        subprocess.run(command, check=True, timeout=INSTALL_SECONDS)

    folder = cached("opencode", (OPENCODE, OPENCODE_VERSION), build) / "node_modules" / OPENCODE / "bin"
    server = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": "${OPENAI_BASE_URL}", "apiKey": "${OPENAI_API_KEY}"},
        "models": {"policy": {"limit": {"context": 50_000, "output": 1000}}},
    }
    config = {"model": "coppice/policy", "provider": {"coppice": server}, "enabled_providers": ["coppice"]}
    config |= {"share": "disabled", "autoupdate": False, "permission": "allow"}
    off = ("AUTOUPDATE", "SHARE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
    return {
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
    return {
        "command": ["sh", "-c", script],
        "env": {
            "MSWEA_CONFIGURED": "1",
            "MSWEA_COST_TRACKING": "ignore_errors",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        },
        "sandbox": {"python": str(python)},
    }


def bash(command):
    return f"<tool_call>{json.dumps({'name': 'bash', 'arguments': {'command': command}})}</tool_call>"


async def solve(agent, script, **spec):
    """The rollout, and every reply that the engine gave."""
    replies = []

    def recorded(prompt):
        replies.append(script(prompt))
        return replies[-1]

    (rollout,) = await play(
        None,
        size=1,
        sampler=scripted_sampler(recorded, context_length=CONTEXT),
        prompt={"user": "Fix add() in maths.py."},
        provider={"kind": "command", "files": FILES, "verify": HIDDEN_TEST, "timeout": 200, **agent},
        retries=0,
        **spec,
    )
    assert (rollout.reward, rollout.stop_reason) == (1, "stop"), (rollout.error, rollout.info)
    assert rollout.info["exit_code"] == 0, rollout.info
    return rollout, replies


def trained_replies(rollout):
    """The text of each stretch of tokens that carries loss, checked against the packed trees."""
    failed = Rollout(calls=[], reward=0.0)  # So that the group is not flat.
    batch = make_batch([Group(0, [rollout, failed])], parse(RunConfig, {"model": "scripted"}))
    found = []
    for pack in pack_samples(batch.samples, budget=10 * CONTEXT):
        assert len(set(pack.predictors())) == sum(len(each.call.output_ids) for each in pack.samples)
        for path, sample in zip(pack.paths, pack.samples, strict=True):
            tokens = [pack.tokens[slot] for slot in path.slots]
            assert tokens == sample.call.ids[:-1]
            found.append(TOKENIZER.decode(tokens[len(sample.call.prompt_ids) :]))
    return sorted(found)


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
    assert trained_replies(rollout) == sorted(set(replies) - ({title, summary} if filtered else set()))


async def test_mini_swe_agent_with_a_turn_that_it_drops(mini_swe_agent):
    dropped = "I forgot to call the tool."
    turns = [bash("cat maths.py"), dropped, bash(FIX), bash("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")]
    remaining = iter(turns)
    rollout, replies = await solve(mini_swe_agent, lambda _: next(remaining))
    assert replies == turns and dropped not in TOKENIZER.decode(rollout.calls[-1].prompt_ids)
    assert [call.parent for call in rollout.calls] == [None, 0, 0, 2]
    assert trained_replies(rollout) == sorted(turns)
