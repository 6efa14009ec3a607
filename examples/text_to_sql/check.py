import json
import sys
from pathlib import Path

found, task = Path("answer.txt"), json.loads(Path("task.json").read_text())
sys.exit(not (found.exists() and found.read_text() == task["answer"]))
