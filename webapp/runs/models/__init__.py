from webapp.runs.models.change import Change
from webapp.runs.models.part import Part
from webapp.runs.models.results import Checkpoint, Evaluation, Export, Standing, Step
from webapp.runs.models.run import Event, Handover, Run, RunEnvironment, emit

__all__ = [
    "Change",
    "Checkpoint",
    "Evaluation",
    "Event",
    "Export",
    "Handover",
    "Part",
    "Run",
    "RunEnvironment",
    "Standing",
    "Step",
    "emit",
]
