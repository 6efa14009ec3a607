import subprocess
import sys

import pytest

PLAY = """
import asyncio, resource
from tests.support.agents import agent
from tests.support.scripted import play, python_reward

resource.setrlimit(resource.RLIMIT_NOFILE, {limits})
provider, notices = agent("chat('hi'); time.sleep(1)"), []
rewards = [python_reward("def reward(): return 1")]
played = asyncio.run(play(["a"] * {agents}, provider=provider, rewards=rewards, retries=0, notices=notices))
print(sum(each.reward or 0 for each in played), any("limit on open files" in each for each in notices))
"""


@pytest.mark.full
@pytest.mark.parametrize(("limits", "agents", "warns"), [((1024, 1024), 256, True), ((64, 4096), 32, False)])
def test_many_agents_run_under_a_low_limit_on_open_files(limits, agents, warns):
    code = PLAY.format(limits=limits, agents=agents)
    ended = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=280, check=False
    )
    assert ended.stdout.split() == [f"{agents}.0", str(warns)], ended.stderr[-2000:]
