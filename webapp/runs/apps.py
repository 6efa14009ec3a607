from django.apps import AppConfig


class RunsConfig(AppConfig):
    name = "webapp.runs"

    def ready(self) -> None:
        from webapp.runs.placement import RunPlacement  # Models can be imported only now.
        from webapp.workers.scheduler import placements

        placements[self.label] = RunPlacement()
