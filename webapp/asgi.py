"""Pages, REST and websockets as one ASGI application."""

import os
from typing import Any

import django

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "webapp.settings")
django.setup(set_prefix=False)  # Models can be imported only after this.

from channels.routing import ProtocolTypeRouter  # noqa: E402
from django.conf import settings  # noqa: E402
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware  # noqa: E402

from webapp.api.body_limit import BodyLimit  # noqa: E402
from webapp.claims import relay  # noqa: E402
from webapp.claims.handler import Handler  # noqa: E402
from webapp.routing import websocket_application  # noqa: E402

django_application = BodyLimit(
    Handler()
)  # The relay has the gateway's limit, since its requests hold images.


async def http_application(scope: Any, receive: Any, send: Any) -> None:
    await (relay.relay if scope["path"].startswith(relay.PREFIX) else django_application)(
        scope, receive, send
    )


router: Any = ProtocolTypeRouter({"http": http_application, "websocket": websocket_application})
# Takes a client's address from X-Forwarded-For, where a trusted proxy has sent it.
application = ProxyHeadersMiddleware(router, settings.TRUSTED_PROXIES)
