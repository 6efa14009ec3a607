"""What a server offers: its environments, their splits and the splits' tasks."""

from dataclasses import dataclass
from urllib.parse import quote

from rollouts.errors import CoppiceError
from rollouts.providers.openreward import wire
from rollouts.providers.openreward.client import Client, Refused
from rollouts.providers.openreward.config import OpenRewardSettings
from rollouts.types import Row

PAGE = 256


@dataclass(frozen=True)
class Catalogue:
    client: Client
    name: str
    training_split: str | None
    held_out_split: str | None
    splits: list[str]

    def path(self, route: str) -> str:
        return _path(self.name, route)

    async def tools(self) -> wire.ToolList:
        return await self.client.read(wire.TOOLS, "GET", self.path("tools"))

    async def count(self, split: str) -> int:
        answer = await self.client.read(wire.TASK_COUNT, "POST", self.path("num_tasks"), {"split": split})
        return answer.num_tasks

    async def tasks(self, split: str, limit: int) -> list[Row]:
        count = await self.count(split)
        if count <= limit:
            try:  # Tried first, since by default a server lists the whole split anew for each task of a page.
                return (
                    await self.client.read(wire.TASKS, "POST", self.path("tasks"), {"split": split})
                ).tasks
            except Refused as refusal:
                if refusal.status != 400:  # 400: this environment gives its tasks only by index.
                    raise
        rows, count = list[Row](), min(count, limit)
        for start in range(0, count, PAGE):
            page = {"split": split, "start": start, "stop": min(start + PAGE, count)}
            rows += (await self.client.read(wire.TASKS, "POST", self.path("task_range"), page)).tasks
        return rows


async def discover(client: Client, config: OpenRewardSettings) -> Catalogue:
    names = await client.read(wire.NAMES, "GET", "/list_environments")
    matching = [name for name in names if name.lower() == (config.environment or name).lower()]
    if len(matching) != 1:
        raise CoppiceError(
            f"Set `environment` to one of those that the OpenReward server has: {', '.join(names) or 'none'}."
        )
    splits = await client.read(wire.SPLITS, "GET", _path(matching[0], "splits"))
    known = [split.name for split in splits]
    for chosen in (config.split, config.held_out_split):
        if chosen and chosen not in known:
            raise CoppiceError(f"'{matching[0]}' has no split '{chosen}'. It has: {', '.join(known)}.")
    training = config.split or _first(splits, "train")
    others = [split for split in splits if split.name != training]
    held_out = config.held_out_split or _first(others, "validation") or _first(others, "test")
    return Catalogue(client, matching[0], training, held_out, known)


def _first(splits: list[wire.Split], type_: str) -> str | None:
    return next((split.name for split in splits if split.type == type_), None)


def _path(environment: str, route: str) -> str:
    return f"/{quote(environment, safe='')}/{route}"
