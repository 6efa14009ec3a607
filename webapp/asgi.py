"""Pages, REST and websockets as one ASGI application."""

import os
from typing import Any

from django.core.asgi import get_asgi_application

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "webapp.settings")
django_application = get_asgi_application()  # Models can be imported only after this.

from channels.routing import ProtocolTypeRouter  # noqa: E402
from django.conf import settings  # noqa: E402
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware  # noqa: E402

from webapp.api.body_limit import BodyLimit  # noqa: E402
from webapp.routing import websocket_application  # noqa: E402

router: Any = ProtocolTypeRouter({"http": BodyLimit(django_application), "websocket": websocket_application})
# Takes a client's address from X-Forwarded-For, where a trusted proxy has sent it.
application = ProxyHeadersMiddleware(router, settings.TRUSTED_PROXIES)
