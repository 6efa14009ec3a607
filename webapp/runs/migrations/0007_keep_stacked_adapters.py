from pathlib import Path

from django.db import migrations


def keep_stacks(apps, schema_editor):
    """A LoRA fork of an adapter was started with a new adapter on top, before there was a choice."""
    runs, forks = apps.get_model("runs", "Run").objects, apps.get_model("bench", "Fork").objects
    for run in runs.only("config").iterator():
        if not (lora := run.config.get("lora")):
            continue
        if parent := forks.filter(run=run.pk).values_list("checkpoint__run__config", flat=True).first():
            is_stacked = parent.get("lora")
        else:
            try:
                is_stacked = (Path(run.config["model"]).expanduser() / "adapter_config.json").exists()
            except (OSError, RuntimeError):  # Its own checkpoints say so too.
                is_stacked = False
        if is_stacked:
            runs.filter(pk=run.pk).update(config={**run.config, "lora": {**lora, "stack": True}})


class Migration(migrations.Migration):

    dependencies = [
        ('runs', '0006_changes'),
        ('bench', '0001_initial'),
    ]

    operations = [
        migrations.RunPython(keep_stacks, migrations.RunPython.noop),
    ]
