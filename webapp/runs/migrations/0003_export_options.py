from django.db import migrations, models


def mark_outdated(apps, schema_editor):
    apps.get_model("runs", "Export").objects.filter(status="succeeded").update(outdated=True)


class Migration(migrations.Migration):

    dependencies = [
        ('runs', '0002_run_lacks_collector'),
    ]

    operations = [
        migrations.AddField(
            model_name='export',
            name='dtype',
            field=models.CharField(choices=[('float32', 'float32'), ('bfloat16', 'bfloat16'), ('float16', 'float16')], default='float32', max_length=16),
        ),
        migrations.AddField(
            model_name='export',
            name='hub_repository',
            field=models.CharField(blank=True, help_text='Where it is pushed, if anywhere.', max_length=200),
        ),
        migrations.AddField(
            model_name='export',
            name='hub_visibility',
            field=models.CharField(choices=[('private', 'Private'), ('public', 'Public')], default='private', max_length=16),
        ),
        migrations.AddField(
            model_name='export',
            name='hub_url',
            field=models.TextField(blank=True, help_text='The commit that the push made.'),
        ),
        migrations.AddField(
            model_name='export',
            name='base_gap',
            field=models.FloatField(blank=True, help_text='The same on the base as it was published, for an adapter trained on bfloat16 or NF4 weights.', null=True),
        ),
        migrations.AddField(
            model_name='export',
            name='outdated',
            field=models.BooleanField(default=False, help_text="Coppice 0.1 packed it, without the base's own files. Other programs may misread it."),
        ),
        migrations.RunPython(mark_outdated, migrations.RunPython.noop),
    ]
