"""Rests a task for some epochs after its group was flat.

A draw is passed over by never being admitted. So nothing is kept but the groups themselves, and whatever undoes
them, or shares them between collectors, does the same for this.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from rollouts.collection.mixture import Mixture

FIRST_BATCH, LARGEST_BATCH = 32, 4096


class Play(NamedTuple):
    """A group that a step has consumed."""

    draw: int
    flat: bool


LatestPlays = Callable[[set[int]], Iterable[Play]]
"""Gives the latest play of each of these task indices, in each environment that has one."""


class Revisits:
    def __init__(self, every: int, mixture: Mixture, *, seed: int, shuffle: bool) -> None:
        self._every, self._seed, self._shuffle = every, seed, shuffle
        self._mixture = Mixture(mixture.members)  # Its own, since a store may ask from another thread.

    def due(self, first: int, latest_plays: LatestPlays) -> Iterator[int]:
        """The draws from `first` on whose tasks are not resting. No task rests for `every` epochs in a row."""
        size = FIRST_BATCH
        while True:
            places = {draw: self._place(draw) for draw in range(first, first + size)}
            flat = (play for play in latest_plays({index for (_, index), _ in places.values()}) if play.flat)
            flat_in = dict(self._place(play.draw) for play in flat)
            for draw, (task, epoch) in places.items():
                if task not in flat_in or epoch >= flat_in[task] + self._every:
                    yield draw
            first, size = first + size, min(4 * size, LARGEST_BATCH)

    def _place(self, draw: int) -> tuple[tuple[int, int], int]:
        """A draw's environment and task, and its epoch in that environment."""
        position, own = self._mixture.pick(draw)
        tasks = self._mixture.members[position].tasks
        return (position, tasks.index_of(own, seed=self._seed, shuffle=self._shuffle)), own // len(tasks)
