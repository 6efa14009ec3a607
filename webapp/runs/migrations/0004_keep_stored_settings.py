from django.db import migrations

# What these runs were started with, before there was a choice.
AS_STARTED = {"base_weights": "float32", "tool_call_format": "generic"}


def keep_settings(apps, schema_editor):
    runs = apps.get_model("runs", "Run").objects
    for run in runs.only("config").iterator():
        runs.filter(pk=run.pk).update(config={**AS_STARTED, **run.config})


class Migration(migrations.Migration):

    dependencies = [
        ('runs', '0003_export_options'),
    ]

    operations = [
        migrations.RunPython(keep_settings, migrations.RunPython.noop),
    ]
