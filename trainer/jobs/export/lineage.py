"""The original model under a checkpoint, through any number of forks."""

from dataclasses import dataclass
from pathlib import Path

from rollouts.errors import CoppiceError
from rollouts.modeling.adapters import adapter_base, base_of, is_adapter, trained_on
from rollouts.modeling.files import hub_revision, local_folder, model_folder
from rollouts.modeling.narrow import NARROWEST_FIRST, BaseWeights
from trainer.learner.base_identity import is_checkpoint
from trainer.store.manifest import read_manifest


@dataclass(frozen=True)
class Lineage:
    base: Path
    name: str
    """The base as the first run named it."""
    adapters: list[Path]
    """The checkpoint and those under it, down to the first whole model. Oldest first."""
    lost: str | None = None
    """An earlier model whose folder is gone. `base` is then the oldest full checkpoint that is left."""

    @property
    def revision(self) -> str | None:
        return hub_revision(self.base)

    @property
    def base_weights(self) -> BaseWeights:
        """How the model under the adapters was held. A fork never gets back what its parent had rounded away."""
        return min(map(trained_on, self.adapters), key=NARROWEST_FIRST.index, default="float32")


def lineage_of(checkpoint: Path, *, as_adapter: bool = False) -> Lineage:
    folder, name, seen = checkpoint, read_manifest(checkpoint).model, []
    adapters: list[Path] = []
    while is_adapter(folder) or is_checkpoint(folder):
        if folder.resolve() in seen:
            raise CoppiceError(f"The checkpoint in {folder} is its own base: a folder has been replaced.")
        seen.append(folder.resolve())
        if is_adapter(folder):
            if len(adapters) == len(seen) - 1:
                adapters.insert(0, folder)
            name = base_of(folder)[0]
            folder = adapter_base(folder)
            continue
        if as_adapter:
            raise CoppiceError(
                f"The run that saved {folder} trained all weights, so no adapter on the original base gives this "
                "checkpoint. Export it merged."
            )
        manifest = read_manifest(folder)
        if not manifest.model_revision and not local_folder(manifest.model):
            return Lineage(folder, manifest.model, adapters, lost=manifest.model)
        name, folder = manifest.model, model_folder(manifest.model, manifest.model_revision)
    return Lineage(folder, name, adapters)
