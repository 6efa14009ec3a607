"""The example that the API reference offers for each route that takes a launch, in place of one with every setting."""

from typing import Any

from webapp.environments.models import Environment
from webapp.launching.presets import PRESETS
from webapp.projects.scope import Visit, roles_of, usable, visiting

GRID = {"optimizer.learning_rate": [1e-5, 3e-5], "seed": [0, 1]}
ROUTES: dict[str, dict[str, Any]] = {
    "runs/": {},
    "preflights/": {},
    "memory-plans/": {},
    "run-files/write/": {},
    "sweeps/": {"grid": GRID},
}


def add_examples(result: dict[str, Any], request: Any = None, **_: Any) -> dict[str, Any]:
    """A post-processing hook of drf-spectacular. With the reader's newest environment, it works as it is."""
    newest = None
    if request and request.user.is_authenticated:
        # The schema's route needs no role, so the guard has not said who is asking.
        with visiting(Visit(request.user, roles_of(request.user))):
            newest = usable(Environment.objects.filter(archived=False)).order_by("id").last()
    body = {
        "name": "Quick trial",
        "environment": newest.pk if newest else 1,
        "config": PRESETS["trial"].config,
    }
    for route, more in ROUTES.items():
        content = result["paths"][f"/api/v1/{route}"]["post"]["requestBody"]["content"]
        content["application/json"]["example"] = body | more
    return result
