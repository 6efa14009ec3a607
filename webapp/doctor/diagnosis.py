"""What a check concludes, and how one is held to its deadline."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from rollouts.errors import CoppiceError


@dataclass(frozen=True)
class Diagnosis:
    verdict: Literal["ok", "skip", "warn", "fail"]
    detail: str
    remedy: str = ""


def within(seconds: float, check: Callable[[], Diagnosis]) -> Diagnosis:
    """On a thread that can be left behind, since a dead mount or a frozen server may never let go of it."""
    found: list[Diagnosis] = []

    def run() -> None:
        try:
            found.append(check())
        except TimeoutError:
            pass
        except CoppiceError as error:
            found.append(Diagnosis("fail", str(error), "Put that right, and run `coppice doctor` again."))
        except Exception as error:
            detail = f"{type(error).__name__}: {first_line(error)}"
            found.append(Diagnosis("fail", detail, "Put right any failure above, which may be the cause."))

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    remedy = "Look for a frozen server, driver or mount. On a busy machine, raise --timeout."
    return found[0] if found else Diagnosis("fail", f"No answer within {seconds:g} s.", remedy)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
