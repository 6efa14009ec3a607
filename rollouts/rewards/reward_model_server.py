"""The process that holds a reward model. Its first message says which, and it ends when its socket closes."""

import json
import socket
import sys
from collections.abc import Callable
from typing import Any

from rollouts.errors import CoppiceError
from rollouts.rewards.classifier import Classifier


def serve(connection: socket.socket) -> None:
    classifier: Classifier | None = None

    def handle(message: dict[str, Any]) -> Any:
        nonlocal classifier
        if classifier:
            return classifier.score(**message)
        classifier = Classifier(**message)
        return classifier.commit

    for line in connection.makefile("rb"):
        number, message = json.loads(line)
        connection.sendall(json.dumps([number, _answer(handle, message)]).encode() + b"\n")


def _answer(handle: Callable[[Any], Any], message: Any) -> dict[str, Any]:
    try:
        return {"value": handle(message)}
    except CoppiceError as error:
        return {"error": str(error)}
    except Exception as error:  # After some, such as CUDA's, nothing else would work either.
        return {"error": f"{type(error).__name__}: {error}", "spent": True}


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
