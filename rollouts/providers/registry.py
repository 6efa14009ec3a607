"""Every kind of provider: ours, and those that installed packages declare as entry points."""

import functools
import logging
import operator
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Annotated, TypeAlias, get_args

from pydantic import Field

from rollouts.providers.base import ProviderSettings
from rollouts.providers.command import CommandConfig
from rollouts.providers.external.provider import ExternalConfig
from rollouts.providers.reasoning_gym import ReasoningGymConfig
from rollouts.providers.single_turn import SingleTurnConfig
from rollouts.providers.tools import ToolsConfig
from rollouts.providers.upstream import HarnessConfig, NemoGymConfig, OpenEnvConfig, OpenRewardConfig

ENTRY_POINT_GROUP = "coppice.providers"
BUILT_IN: list[type[ProviderSettings]] = [
    SingleTurnConfig,
    ToolsConfig,
    CommandConfig,
    ExternalConfig,
    ReasoningGymConfig,
    OpenEnvConfig,
    HarnessConfig,
    NemoGymConfig,
    OpenRewardConfig,
]

logger = logging.getLogger(__name__)


def _kind(settings: type[ProviderSettings]) -> str:
    (kind,) = get_args(settings.model_fields["kind"].annotation)
    return str(kind)


def _installed() -> list[type[ProviderSettings]]:
    kinds = {_kind(settings): settings for settings in BUILT_IN}
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            settings = entry.load()
            if not issubclass(settings, ProviderSettings) or _kind(settings) in kinds:
                raise TypeError("it must be a ProviderSettings class with a kind of its own")
        except Exception as error:  # One broken package must not take the service down.
            logger.error("Provider '%s' (%s) is left out: %r", entry.name, entry.value, error)
        else:
            kinds[_kind(settings)] = settings
    return list(kinds.values())


if TYPE_CHECKING:
    ProviderConfig: TypeAlias = ProviderSettings
else:
    ProviderConfig = Annotated[functools.reduce(operator.or_, _installed()), Field(discriminator="kind")]
