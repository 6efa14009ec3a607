"""The role that each route needs. A route that nothing here covers is for administrators alone.

Pages, REST and websockets share the tables: a route is written without `api/v1/` or `ws/`.
"""

import re
from typing import NamedTuple

from webapp.projects.models import Role


class Needs(NamedTuple):
    """None admits every user who is signed in."""

    to_read: Role | None
    to_write: Role | None


OPEN = Needs(None, None)
LIST = Needs(None, Role.MEMBER)
RECORD = Needs(Role.VIEWER, Role.MEMBER)
FORM = Needs(Role.MEMBER, Role.MEMBER)
OWNERS = Needs(Role.OWNER, Role.OWNER)

RECORDS = {
    "checkpoints": "runs.Checkpoint",
    "connection-tests": "environments.ConnectionTest",
    "datasets": "environments.Dataset",
    "datasets/imports": "environments.HubImport",
    "demonstration-jobs": "curation.DemonstrationJob",
    "endpoints": "serving.Endpoint",
    "environments": "environments.Environment",
    "exports": "runs.Export",
    "file-archives": "environments.FileArchive",
    "groups": "trajectories.Group",
    "hub-imports": "environments.HubImport",
    "launch-keys": "automation.LaunchKey",
    "preflights": "launching.Preflight",
    "projects": "accounts.Project",
    "prompt-previews": "environments.PromptPreview",
    "rescores": "bench.Rescore",
    "reward-trials": "bench.Trial",
    "rollouts": "trajectories.Rollout",
    "runs": "runs.Run",
    "runs/preflights": "launching.Preflight",
    "runs/sweeps": "launching.Sweep",
    "sweeps": "launching.Sweep",
    "webhook-deliveries": "automation.Delivery",
    "webhooks": "automation.Webhook",
    "webhooks/deliveries": "automation.Delivery",
}
"""What the first id in a route names. Every route below that id needs `RECORD`, unless `ROUTES` says more."""

PERSONAL = ("account/", "sign-out/", "tokens/")
"""Routes that begin so touch only the user's own account."""

ROUTES = {
    # Without an id, the role is needed in some project, and then in each one that the request names.
    "": OPEN,
    "claims/<str:claim>/finish/": FORM,
    "claims/<str:claim>/renew/": FORM,
    "compare/": LIST,
    "comparison/": LIST,
    "comparison/tasks/": LIST,
    "connection-tests/": LIST,
    "datasets/": LIST,
    "datasets/import/": FORM,
    "datasets/new/": FORM,
    "demonstration-jobs/": LIST,
    "endpoints/": LIST,
    "environments/": LIST,
    "environments/new/": FORM,
    "environments/new/test/": FORM,
    "exports/": LIST,
    "file-archives/": LIST,
    "hub-imports/": LIST,
    "images/<str:sha256>/": LIST,
    "images/<str:sha256>/thumbnail/": LIST,
    "launch-keys/": LIST,
    "memory-plans/": LIST,
    "preflights/": LIST,
    "presets/": LIST,
    "prompt-previews/": LIST,
    "records/delete/": FORM,
    "records/edit/": FORM,
    "rescores/": LIST,
    "reward-trials/": LIST,
    "rollouts/": LIST,
    "rollouts/export/": LIST,
    "run-files/read/": LIST,
    "run-files/write/": LIST,
    "runs/": LIST,
    "runs/new/": FORM,
    "runs/new/defaults/": FORM,
    "runs/new/memory/": FORM,
    "runs/new/yaml/": FORM,
    "runs/preflights/": LIST,
    "runs/sweeps/": LIST,
    "sweeps/": LIST,
    "storage/": RECORD,
    "storage/free/": FORM,
    "workers/": RECORD,
    "workers/ID/": RECORD,
    "webhook-deliveries/": Needs(None, Role.OWNER),
    "webhooks/": Needs(None, Role.OWNER),
    "projects/": OPEN,  # Making one is a permission of the user's.
    "checkpoints/ID/export/new/": FORM,
    "checkpoints/ID/fork/": FORM,
    "checkpoints/ID/playground/": FORM,
    "datasets/ID/split/": FORM,
    "environments/ID/bench/": FORM,
    "environments/ID/demonstrate/": FORM,
    "environments/ID/edit/": FORM,
    "runs/ID/demonstrations/": FORM,
    "runs/ID/further/": FORM,
    "runs/sweeps/ID/rename/": FORM,
    "projects/ID/": Needs(Role.VIEWER, Role.OWNER),
    "projects/ID/audit-log/": OWNERS,
    "projects/ID/leave/": Needs(Role.VIEWER, Role.VIEWER),
    "projects/ID/members/": Needs(Role.VIEWER, Role.OWNER),
    "projects/ID/members/ID/": Needs(Role.VIEWER, Role.OWNER),
}


class Rule(NamedTuple):
    needs: Needs
    model: str | None = None
    """The label of the model whose record the route's first id names."""


def plain(route: str) -> str:
    """A URL pattern as the tables write it."""
    return re.sub(r"<int:\w+>", "ID", re.sub(r"^(api/v1|ws)/", "", route))


def rule_for(route: str) -> Rule | None:
    if route.startswith(PERSONAL):
        return Rule(OPEN)
    before, has_id, _ = route.partition("/ID/")
    if has_id and (model := RECORDS.get(before)):
        is_owners = before == "projects" or model in ("automation.Webhook", "automation.Delivery")
        return Rule(ROUTES.get(route, OWNERS if is_owners else RECORD), model)
    return Rule(ROUTES[route]) if route in ROUTES else None
