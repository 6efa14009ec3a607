"""Workers hand each other weights, and the web server exports, through COPPICE_HOME. So all need the same."""

from django.conf import settings

from rollouts.errors import CoppiceError
from webapp.home import stored_secret
from webapp.workers.models import Home


def mark_home() -> None:
    Home.objects.update_or_create(pk=1, defaults={"mark": stored_secret(settings.COPPICE_HOME, "home")})


def is_home_marked() -> bool:
    return Home.objects.exists()


def check_home() -> None:
    if not Home.objects.filter(mark=stored_secret(settings.COPPICE_HOME, "home")).exists():
        raise CoppiceError(
            f"{settings.COPPICE_HOME} is not the folder that this database's `coppice up` uses. "
            "Mount that one, and name it in COPPICE_HOME."
        )
