"""Kills a learner at one stage of its next checkpoint. Python imports this by itself, from PYTHONPATH.

The suite writes the stage's name to the file `TRIPWIRE`, and the learner deletes the file as it dies.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path

TRIPWIRE = Path(os.environ["TRIPWIRE"])


def is_checkpoint(path):
    return f"{os.sep}checkpoints{os.sep}" in str(path) and str(path).endswith(".partial")


def trap(owner, name, applies, *, after):
    original = getattr(owner, name)

    def trapped(*arguments, **options):
        if not applies(*arguments):
            return original(*arguments, **options)
        if after:
            original(*arguments, **options)
        TRIPWIRE.unlink()
        return os.kill(os.getpid(), signal.SIGKILL)

    setattr(owner, name, trapped)


def arm():
    while not (TRIPWIRE.exists() and "runs.run" in sys.argv):
        time.sleep(0.05)
    stage = TRIPWIRE.read_text()
    while not hasattr(sys.modules.get("trainer.loop"), "Training"):
        time.sleep(0.05)
    if stage == "weights written":  # The optimizer's state comes next.
        trap(sys.modules["torch"], "save", lambda *_: True, after=False)
    elif stage in ("rest written", "renamed"):
        trap(os, "rename", lambda source, *_: is_checkpoint(source), after=stage == "renamed")
    else:  # Its row is written, and not yet committed.
        cursor = sys.modules["django.db.backends.utils"].CursorWrapper
        trap(cursor, "execute", lambda _, sql, *__: 'INSERT INTO "runs_checkpoint"' in str(sql), after=True)


def watch():
    threading.Thread(target=arm, daemon=True).start()


if "webapp.execution.child" in sys.orig_argv:
    watch()
elif "webapp.execution.fork_server" in sys.orig_argv:
    os.register_at_fork(after_in_child=watch)
