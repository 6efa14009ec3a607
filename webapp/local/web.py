"""The web server's process: `python -m webapp.local.web DESCRIPTOR` serves on an inherited socket."""

import gc
import importlib
import socket
import sys

import uvicorn

MAX_WEBSOCKET_MESSAGE_BYTES = 2**16

if __name__ == "__main__":
    # A page gives up the interpreter's lock at each query, and would wait 5 ms to get it back from agents' requests.
    sys.setswitchinterval(0.001)
    config = uvicorn.Config(
        "webapp.asgi:application",
        lifespan="off",
        log_config=None,  # Django's settings say how to log.
        access_log=False,
        proxy_headers=False,  # The application knows which proxies to trust.
        server_header=False,
        timeout_graceful_shutdown=3,
        # Longer than clients keep an idle connection, or an agent's next call could meet its closing.
        timeout_keep_alive=75,
        ws_max_size=MAX_WEBSOCKET_MESSAGE_BYTES,
    )
    config.load()
    importlib.import_module("webapp.urls")
    gc.freeze()  # Or each full collection would go through all that was imported, and hold up a page.
    uvicorn.Server(config).run(sockets=[socket.socket(fileno=int(sys.argv[1]))])
