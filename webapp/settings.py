"""Django's settings. An instance is configured by environment variables alone."""

import hashlib
import logging
import os
from pathlib import Path
from typing import Any

import dj_database_url
import django_stubs_ext
from django.http.request import split_domain_port

from webapp import variables
from webapp.home import instance_home, stored_secret
from webapp.local.address import public_url
from webapp.local.services import recorded_services

django_stubs_ext.monkeypatch()

PACKAGE = Path(__file__).parent
COPPICE_HOME = instance_home()
SECRET_KEY = os.environ.get("COPPICE_SECRET_KEY") or stored_secret(COPPICE_HOME, "django")
# Of environments' secrets. It is apart from Django's key, which can then be changed without losing them.
ENCRYPTION_KEY = os.environ.get("COPPICE_ENCRYPTION_KEY") or stored_secret(COPPICE_HOME, "encryption")
ALLOWED_HOSTS = ["127.0.0.1", "localhost", "[::1]", *variables.listed("COPPICE_ALLOWED_HOSTS")]
WEBHOOK_HOSTS = variables.listed("COPPICE_WEBHOOK_HOSTS")

_services = recorded_services(COPPICE_HOME)
REDIS_URL = _services.redis_url if _services else "redis://never-started.invalid"
DATABASES: dict[str, Any] = {}
if _services:
    DATABASES["default"] = dj_database_url.parse(_services.database_url)
else:  # Enough for the commands that open no connection.
    DATABASES["default"] = {"ENGINE": "django.db.backends.postgresql", "NAME": "coppice"}
    DATABASES["default"]["HOST"] = "/run-coppice-up-first-or-set-DATABASE_URL"
DATABASES["default"].setdefault("OPTIONS", {}).setdefault("connect_timeout", 10)
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

INSTALLED_APPS = [
    "webapp.accounts",
    "webapp.projects",
    "webapp.images",
    "webapp.environments",
    "webapp.runs",
    "webapp.trajectories",
    "webapp.workers",
    "webapp.automation",
    "webapp.bench",
    "webapp.curation",
    "webapp.housekeeping",
    "webapp.insights",
    "webapp.launching",
    "webapp.serving",
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.humanize",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_filters",
    "drf_spectacular",
    "drf_spectacular_sidecar",
    "rest_framework",
]
MIDDLEWARE = [
    "webapp.monitoring.requests.RequestRecorder",
    "webapp.api.ignored.IgnoredInput",
    "webapp.accounts.headers.SecurityHeaders",
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.auth.middleware.LoginRequiredMiddleware",
    "webapp.accounts.rates.PageRateLimit",
    "django.contrib.messages.middleware.MessageMiddleware",
    "webapp.projects.guard.RoleMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
ROOT_URLCONF = "webapp.urls"
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        # The first is where the wheel has them, the second where a checkout does.
        "DIRS": [
            next(path for path in (PACKAGE / "templates", PACKAGE.parent / "templates") if path.is_dir())
        ],
        "APP_DIRS": True,
        "OPTIONS": {
            "libraries": {"display": "webapp.pages.display"},
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
                "webapp.projects.context.roles",
            ],
        },
    }
]
STATIC_URL = "/static/"
STATICFILES_DIRS = [PACKAGE / "static"]
WHITENOISE_USE_FINDERS = True  # No collectstatic step to forget.
TIME_ZONE = "UTC"

AUTH_USER_MODEL = "accounts.User"
AUTHENTICATION_BACKENDS = ["webapp.accounts.signing_in.ThrottledBackend"]
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]
LOGIN_URL = "/sign-in/"
LOGIN_REDIRECT_URL = "/"
LOGOUT_REDIRECT_URL = LOGIN_URL
# Browsers share cookies between ports, so each instance on a host needs a name of its own.
SESSION_COOKIE_NAME = f"coppice_{hashlib.sha256(f'cookie:{SECRET_KEY}'.encode()).hexdigest()[:8]}"

# A proxy that ends TLS passes requests on as plain HTTP, while browsers name the https origin.
CSRF_TRUSTED_ORIGINS = [f"https://{host}" for host in variables.listed("COPPICE_ALLOWED_HOSTS")]
if _public := public_url():
    _scheme, _, _address = _public.partition("://")
    ALLOWED_HOSTS.append(split_domain_port(_address)[0])
    CSRF_TRUSTED_ORIGINS.append(_public)
    if _scheme == "https":  # These are the production settings.
        SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = True
        # Believed from any peer, since a container's proxy has no fixed address and a lie only spoils
        # the liar's own links.
        SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
        SECURE_SSL_REDIRECT, SECURE_SSL_HOST = True, _address
        # Probes, scrapers and the server's own commands come past the proxy. None of them has a cookie.
        SECURE_REDIRECT_EXEMPT = ["^healthz$", "^metrics$", "^api/"]
        # Browsers' preload lists ask for a year, so the default commits nobody's domain to them.
        SECURE_HSTS_SECONDS = variables.whole_number("COPPICE_HSTS_SECONDS", 180 * 86_400)
        SECURE_HSTS_INCLUDE_SUBDOMAINS = SECURE_HSTS_PRELOAD = True
TRUSTED_PROXIES = variables.networks("COPPICE_TRUSTED_PROXIES") or ["127.0.0.1", "::1"]

REQUESTS_PER_MINUTE = variables.whole_number("COPPICE_REQUESTS_PER_MINUTE", 6000)
METRICS_TOKEN = variables.optional_secret("COPPICE_METRICS_TOKEN")
DATA_UPLOAD_MAX_MEMORY_SIZE = 16 * 2**20  # Of any request but a dataset's upload.

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": [
        "webapp.accounts.authentication.BearerAuthentication",
        "rest_framework.authentication.SessionAuthentication",
    ],
    "DEFAULT_PERMISSION_CLASSES": ["webapp.projects.guard.HasRole"],
    "DEFAULT_THROTTLE_CLASSES": ["webapp.accounts.rates.ApiRateLimit"],
    "DEFAULT_PARSER_CLASSES": ["webapp.api.json_bodies.BoundedJSONParser"],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_FILTER_BACKENDS": ["django_filters.rest_framework.DjangoFilterBackend"],
    "DEFAULT_PAGINATION_CLASS": "webapp.api.paging.Paging",
    "DEFAULT_SCHEMA_CLASS": "webapp.api.schema.SchemaWithErrors",
    "DEFAULT_METADATA_CLASS": None,  # The OpenAPI schema says more than OPTIONS would.
    "EXCEPTION_HANDLER": "webapp.api.errors.error_response",
    "UNICODE_JSON": False,  # A lone surrogate has an escape in JSON, but no encoding in UTF-8.
}
SPECTACULAR_SETTINGS = {
    "TITLE": "Coppice",
    "DESCRIPTION": "Upload datasets, define environments, launch runs, and read all that they record.",
    "VERSION": "1",
    "OAS_VERSION": "3.1.0",  # The dialect of JSON Schema that pydantic writes.
    "SCHEMA_PATH_PREFIX": "/api/v1",
    "COMPONENT_SPLIT_REQUEST": True,
    "POSTPROCESSING_HOOKS": ["webapp.api.schema.add_settings", "webapp.launching.examples.add_examples"],
    "SERVE_INCLUDE_SCHEMA": False,
    "SERVE_PERMISSIONS": ["rest_framework.permissions.IsAuthenticated"],
    "SWAGGER_UI_DIST": "SIDECAR",
}

CHANNEL_LAYERS = {
    "default": {
        "BACKEND": "channels_redis.core.RedisChannelLayer",
        # Above the layer's five-second blocking read, which would otherwise drop idle websockets.
        "CONFIG": {"hosts": [{"address": REDIS_URL, "socket_timeout": 15, "socket_connect_timeout": 3}]},
    }
}
CELERY_TASK_IGNORE_RESULT = True
CELERY_WORKER_PREFETCH_MULTIPLIER = 1
CELERY_BROKER_URL = REDIS_URL
CELERY_BROKER_CONNECTION_RETRY_ON_STARTUP = True
CELERY_BROKER_CONNECTION_MAX_RETRIES = None
CELERY_BROKER_TRANSPORT_OPTIONS = {"socket_connect_timeout": 3, "socket_timeout": 15}
CELERY_WORKER_HIJACK_ROOT_LOGGER = False

LOG_FORMAT = variables.choice("COPPICE_LOG_FORMAT", "text", "json")
_log_level = variables.choice("COPPICE_LOG_LEVEL", "warning", "info", "debug", "error").upper()
logging.captureWarnings(LOG_FORMAT == "json")
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {
        "text": {"()": "webapp.monitoring.logs.TextFormatter"},
        "json": {"()": "webapp.monitoring.logs.JSONFormatter"},
    },
    "handlers": {"console": {"class": "logging.StreamHandler", "formatter": LOG_FORMAT}},
    "root": {"handlers": ["console"], "level": "WARNING"},
    "loggers": {package: {"level": _log_level} for package in ("rollouts", "trainer", "webapp")},
}
