from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('environments', '0002_preview_chat_template'),
    ]

    operations = [
        migrations.AddField(
            model_name='promptpreview',
            name='tool_call_format',
            field=models.CharField(default='auto', help_text="As a run's setting.", max_length=20),
        ),
    ]
