import io

import pytest
from rich.console import Console

from webapp.local import progress, terminal

STATUS = {"type": "status", "status": "running", "error": "", "step": 0, "total_steps": 40, "notices": []}
EVENTS = [
    {**STATUS, "seq": 1, "phase": "Loading [/bold] :smile: \x1b]0;title"},
    {"type": "eval", "seq": 2, "step": 0, "reward_mean": 0.125},
    {"type": "step", "seq": 3, "step": 1, "reward_mean": 0.25, "step_seconds": 2.0},
]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_the_figures_and_takes_text_literally(monkeypatch, is_terminal):
    console = Console(file=io.StringIO(), force_terminal=is_terminal, width=100, _environ={"TERM": "xterm"})
    monkeypatch.setattr(progress, "console", console)
    monkeypatch.setattr(progress, "say", lambda text: terminal.say(text, to=console))
    shown = progress.RunProgress()
    shown.show(EVENTS)
    shown.close()
    output = console.file.getvalue()
    assert "Loading [/bold] :smile: \ufffd]0;title" in output
    assert "Step 1/40  reward 0.250  held-out 0.125  1:18 left" in output
    assert ("\x1b[" in output) == is_terminal
