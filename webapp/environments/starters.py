"""What the environment form's fields hold to begin with. Each works as it stands."""

import json
import re

from rollouts.prompts.templates import PROMPT_COLUMNS
from webapp.environments.fingerprints import CONTEXT_NAMES, IDENTIFIER
from webapp.environments.models import Dataset
from webapp.tables.layout import USUAL_NAMES

ANSWER_COLUMNS = ("answer", "label", "target", "solution", "output")
ASKING_WORDS = USUAL_NAMES | {"message", "review", "body", "content", "sentence", "request", "description"}
ABOUT_WORDS = {"id", "uuid", "no", "number", "date", "time", "type", "length", "count"}
"""A name that ends in one, such as "Message ID", is about a text and does not hold it."""
REWARD = '''\
def reward(completion, task):
    """Scores one reply. `task` is the row; return None to leave a reply unscored."""
    expected = str(task[{column!r}]).strip().lower()
    reply = completion.strip().lower()
    if reply == expected:
        return 1.0
    # Partial credit gives a model that is rarely right something to climb.
    return 0.3 if expected in reply else 0.0
'''
TOOLS = '''\
def add(a: float, b: float) -> float:
    """Adds two numbers."""
    return a + b
'''
AGENT = '''\
"""Any OpenAI or Anthropic client works here. The row is in task.json."""
import json
import os
from pathlib import Path
from urllib.request import Request, urlopen

messages = json.loads(Path(os.environ["COPPICE_MESSAGES_FILE"]).read_text())
request = Request(
    os.environ["OPENAI_BASE_URL"] + "/chat/completions",
    json.dumps({"model": os.environ["OPENAI_MODEL"], "messages": messages}).encode(),
    {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"},
)
reply = json.load(urlopen(request))["choices"][0]["message"]
Path("answer.txt").write_text(reply["content"] or "")
'''
VERIFIER = """\
# List the answer's column under "Hidden columns", or the agent can read it in its own task.json.
import json
import sys
from pathlib import Path

expected = str(json.loads(Path("task.json").read_text())[{column!r}])
sys.exit(0 if Path("answer.txt").read_text().strip() == expected else 1)
"""
SESSION_FACTORY = """\
import random

from openenv.core.env_server.mcp_types import Tool
from openenv.core.harness import ResourceSession, ResourceSessionFactory, ToolResult, VerifyResult


class Guess(ResourceSession):
    def __init__(self, number):
        self.number, self.found = number, False

    def initial_messages(self):
        return [{"role": "user", "content": "Find my number, from 1 to 9."}]

    def list_tools(self):
        schema = {"type": "object", "properties": {"number": {"type": "integer"}}}
        return [Tool(name="guess", description="Try a number.", input_schema=schema)]

    def call_tool(self, name, arguments):
        self.found = arguments.get("number") == self.number
        return ToolResult(data="Yes." if self.found else "No.", done=self.found)

    def verify(self, transcript, final_state=None):
        return VerifyResult(env_reward=float(self.found), done=True)

    def close(self):
        pass


class Guesses(ResourceSessionFactory):
    def create(self, task, seed=None, episode_id=None):
        return Guess(random.Random(seed).randint(1, 9))


factory = Guesses()
"""


def _text_columns(dataset: Dataset) -> list[str]:
    return [name for name in dataset.columns if name not in dataset.image_columns]


def starter_images(dataset: Dataset) -> str:
    """One on each line. A conversation that holds images places them itself."""
    has_own = any(name.lower() in PROMPT_COLUMNS for name in dataset.image_columns)
    return "" if has_own else "\n".join(dataset.image_columns)


def answer_column(dataset: Dataset | None) -> str:
    columns = (dataset and _text_columns(dataset)) or ["answer"]
    return str(next((name for name in columns if name.lower() in ANSWER_COLUMNS), columns[-1]))


def starter_prompt(dataset: Dataset) -> str:
    """The columns that seem to ask the question, or else all but ids and the answer. Empty if none is needed."""
    if set(PROMPT_COLUMNS) & {name.lower() for name in dataset.columns}:
        return ""
    answer = answer_column(dataset)
    words = {
        name: _words(name)
        for name in _text_columns(dataset)
        if name != answer and not IDENTIFIER.fullmatch(name)
    }
    texts = [
        name for name in words if words[name][-1] not in ABOUT_WORDS and words[name][-1] not in ANSWER_COLUMNS
    ]
    asking = [name for name in texts if name.lower() in USUAL_NAMES]
    asking = asking or [name for name in texts if words[name][-1] in ASKING_WORDS]
    shown = [name for name in texts if not asking or name in asking or name.lower() in CONTEXT_NAMES]
    if dataset.image_columns and not shown:
        return "What does this image show?"
    inserts = {
        name: "{{ " + (name if name.isidentifier() else f"row[{name!r}]") + " }}"
        for name in shown or list(words)[:1] or dataset.columns[:1]
    }
    if len(inserts) == 1:
        return inserts.popitem()[1]
    return "\n".join(f"{' '.join(_words(name)).capitalize()}: {insert}" for name, insert in inserts.items())


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()) or [""]


def starter_reward(dataset: Dataset | None) -> str:
    return REWARD.format(column=answer_column(dataset))


def starters_for(dataset: Dataset | None) -> dict[str, str]:
    """By `kind.setting`, for the rewards and providers that are not yet chosen."""
    return {
        "python.code": starter_reward(dataset),
        "tools.code": TOOLS,
        "command.command": "python agent.py",
        "command.files": json.dumps({"agent.py": AGENT}),
        "command.verify.command": "python verify.py",
        "command.verify.files": json.dumps({"verify.py": VERIFIER.format(column=answer_column(dataset))}),
        "reasoning_gym.generator": "chain_sum",
        "openenv_harness.code": SESSION_FACTORY,
    }
