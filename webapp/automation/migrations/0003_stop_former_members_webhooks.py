from typing import Any

from django.db import migrations


def stop_webhooks(apps: Any, _: Any) -> None:
    """Those whose makers had lost access before that came to turn them off."""
    for webhook in apps.get_model("automation", "Webhook").objects.exclude(enabled_at=None).exclude(created_by=None):
        maker = webhook.created_by
        may_see = maker.is_superuser or maker.memberships.filter(project_id=webhook.project_id).exists()
        if not (maker.is_active and may_see):
            webhook.enabled_at = None
            webhook.off_reason = f"{maker.username}, who made it, may no longer see its runs."
            webhook.save()
            webhook.deliveries.filter(status="pending").update(status="failed", tries_left=0, next_attempt_at=None)


class Migration(migrations.Migration):
    dependencies = [("automation", "0002_makers_and_moves"), ("projects", "0001_initial")]
    operations = [migrations.RunPython(stop_webhooks, migrations.RunPython.noop)]
