from django.urls import path
from rest_framework.routers import SimpleRouter

from webapp.launching import api as routes
from webapp.launching.views import continuing, launch, preflights, sweeps

router = SimpleRouter(use_regex_path=False)
router.register("preflights", routes.Preflights)
router.register("sweeps", routes.Sweeps)

pages = [
    path("runs/new/", launch.launch, name="launch"),
    path("runs/new/defaults/", launch.launch_defaults, name="launch-defaults"),
    path("runs/new/memory/", launch.memory_plan, name="launch-memory"),
    path("runs/new/yaml/", launch.edit_yaml, name="launch-yaml"),
    path("runs/<int:pk>/run.yaml", launch.run_yaml, name="run-yaml"),
    path("runs/<int:pk>/further/", continuing.resume_form, name="run-further"),
    path("runs/<int:pk>/next-step/", continuing.next_step, name="run-next-step"),
    path("runs/<int:pk>/continue-with-rl/", continuing.with_rl, name="run-with-rl"),
    path("runs/preflights/", preflights.preflight_list, name="preflights"),
    path("runs/preflights/<int:pk>/", preflights.report, name="preflight"),
    path("runs/preflights/<int:pk>/launch/", preflights.launch, name="preflight-launch"),
    path("runs/preflights/<int:pk>/repeat/", preflights.repeat, name="preflight-repeat"),
    path("runs/preflights/<int:pk>/stop/", preflights.stop, name="preflight-stop"),
    path("runs/sweeps/", sweeps.sweep_list, name="sweeps"),
    path("runs/sweeps/<int:pk>/", sweeps.sweep, name="sweep"),
    path("runs/sweeps/<int:pk>/rename/", sweeps.rename, name="sweep-rename"),
    path("runs/sweeps/<int:pk>/stop/", sweeps.stop, name="sweep-stop"),
]
api = [
    *router.urls,
    path("memory-plans/", routes.MemoryPlans.as_view(), name="memory-plans"),
    path("presets/", routes.Presets.as_view(), name="presets"),
    path("run-files/read/", routes.ReadRunFile.as_view(), name="run-file-read"),
    path("run-files/write/", routes.WriteRunFile.as_view(), name="run-file-write"),
    path("runs/<int:pk>/clone/", routes.Clone.as_view(), name="run-clone"),
    path("runs/<int:pk>/run-file/", routes.RunFileOfRun.as_view(), name="run-file"),
]
