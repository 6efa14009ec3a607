"""Which rows a run trains on, and whether a supervised one will find demonstrations in them."""

from collections.abc import Sequence

from rollouts.environment import EnvironmentSpec
from rollouts.errors import InvalidInput
from rollouts.prompts.demonstrations import NONE_FOUND, for_demonstrations, has_conversations
from rollouts.prompts.templates import template_columns
from trainer.config import RunConfig
from trainer.config.loss import Sft
from webapp.environments.models import Dataset
from webapp.runs.mixing import MixEntry

FIELD = "config.loss.dataset"


def training_datasets(mix: Sequence[MixEntry], config: RunConfig) -> list[Dataset | None]:
    """For each environment. None where its provider has the tasks."""
    datasets = [entry.environment.revision.dataset for entry in mix]
    if not isinstance(loss := config.loss, Sft):
        return datasets
    if loss.dataset:
        datasets = [_named(loss.dataset, mix)]
    for entry, dataset in zip(mix, datasets, strict=True):
        spec, field = EnvironmentSpec.model_validate(entry.environment.revision.spec), entry.field
        if dataset and loss.dataset:
            spec, field = for_demonstrations(spec, dataset.columns), FIELD
        if problem := _missing(spec, dataset):
            raise InvalidInput({field: problem})
    return datasets


def _missing(spec: EnvironmentSpec, dataset: Dataset | None) -> str | None:
    template = spec.prompt and spec.prompt.assistant
    if not (template or (dataset and has_conversations(dataset.columns))):
        return f"There are no demonstrations to train on. {NONE_FOUND} Or name such rows as loss.dataset."
    if not dataset:
        return None
    for column in sorted(template_columns(template or "") - {*dataset.columns}):
        return f"Dataset '{dataset.name}' has no column '{column}', which prompt.assistant reads."
    try:
        spec.check_columns(dataset.columns, dataset.name)
    except InvalidInput as error:
        return str(error)
    return None


def _named(id_: int, mix: Sequence[MixEntry]) -> Dataset:
    environment = mix[0].environment
    if len(mix) > 1:
        raise InvalidInput({FIELD: "It needs a run of one environment."})
    if not (dataset := Dataset.objects.filter(pk=id_, project=environment.project_id).first()):
        raise InvalidInput({FIELD: f"There is no dataset {id_} in the environment's project."})
    if dataset.pk == environment.revision.eval_dataset_id:
        raise InvalidInput(
            {FIELD: "This is the environment's held-out set, so evaluations would mean nothing."}
        )
    return dataset
