"""Hands out workers' devices, and says why it cannot. It knows nothing of the database."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from webapp.jobs.needs import Need

UNITS = {"cuda": "GPU", "cpu": "CPU slot", "control": "control slot"}


@dataclass(frozen=True)
class Machine:
    name: str
    queues: Sequence[str]
    devices: Mapping[str, Sequence[str]]
    """Ids by kind. Two workers that see one GPU give it the same id."""
    has_vllm: bool = False
    is_up: bool = True

    def serves(self, need: Need) -> bool:
        return need.queue in self.queues and (self.has_vllm or not need.vllm)


@dataclass(frozen=True)
class Grant:
    worker: str
    devices: list[str]


class Pool:
    def __init__(self, machines: Sequence[Machine], taken: Iterable[str] = ()) -> None:
        self._machines, self._taken = machines, set(taken)
        self._held: set[str] = set()

    def take(self, needs: Sequence[Need]) -> list[Grant] | None:
        """A grant for each need, or nothing at all."""
        grants = self._fit(needs, self._taken | self._held)
        self._taken.update(device for grant in grants or () for device in grant.devices)
        return grants

    def hold_for(self, needs: Sequence[Need]) -> None:
        """Keeps what a waiting job could use from later ones, or small jobs would pass a large one for ever."""
        if self._fit(needs, set()):  # Otherwise it waits for a worker, and holding would only idle the rest.
            for need in needs:
                for machine in self._candidates(need, set()):
                    self._held.update(machine.devices[self._kind(need)])

    def obstacle(self, needs: Sequence[Need]) -> str | None:
        """Why these could not be met even if every known worker were up and idle."""
        everything = Pool([replace(machine, is_up=True) for machine in self._machines])
        if not self._machines or everything._fit(needs, set()):
            return None
        for need in needs:
            kind, serving = self._kind(need), [each for each in self._machines if need.queue in each.queues]
            if not serving:
                return f"no worker serves the {need.queue} queue"
            if not (serving := [each for each in serving if each.serves(need)]):
                return "it needs vLLM, which no worker has (see `coppice install-vllm`)"
            if need.count(kind) > (most := max(len(each.devices[kind]) for each in serving)):
                return f"it needs {self._wanted([need])} on one worker, and the most that any has is {most}"
        if (nodes := sum(need.is_node for need in needs)) > 1:
            return f"it needs {self._wanted(needs)} at once, with its learner on {nodes} workers"
        return f"it needs {self._wanted(needs)} at once, for its learner and a collector, and there are fewer"

    def why_not(self, needs: Sequence[Need]) -> str:
        """Why `take` has failed."""
        if obstacle := self.obstacle(needs):
            return f"No worker can take it: {obstacle}"
        if not any(machine.is_up for machine in self._machines):
            return "Waiting for a worker: none is running"
        if not self._fit(needs, set()):
            return f"Waiting for a worker: those that are running cannot give it {self._wanted(needs)}"
        if self._fit(needs, self._taken):
            return "Waiting behind a larger job"
        return f"Waiting for {self._wanted(needs)} to come free"

    def _wanted(self, needs: Sequence[Need]) -> str:
        counts: Counter[str] = Counter()
        for need in needs:
            counts[self._kind(need)] += need.count(self._kind(need))
        return " and ".join(f"{n} {UNITS[kind]}{'s' * (n != 1)}" for kind, n in counts.items())

    def _kind(self, need: Need) -> str:
        if need.device != "auto":
            return need.device
        # A worker that is down counts too: a large model must not land on a CPU during its reboot.
        return "cuda" if any(each.serves(need) and each.devices["cuda"] for each in self._machines) else "cpu"

    def _fit(self, needs: Sequence[Need], taken: set[str]) -> list[Grant] | None:
        """Tries each worker for the last need, which alone differs in kind from those before it."""
        *nodes, last = needs
        for machine in self._candidates(last, taken):
            final = self._grant(machine, last, taken)
            grants: list[Grant] = []
            used, occupied = taken | set(final.devices), {machine.name} if last.is_node else set()
            for need in nodes:
                if not (free := [each for each in self._candidates(need, used) if each.name not in occupied]):
                    break
                grants.append(self._grant(free[0], need, used))
                used.update(grants[-1].devices)
                occupied.add(free[0].name)
            else:
                return [*grants, final]
        return None

    def _candidates(self, need: Need, taken: set[str]) -> list[Machine]:
        """Best first. GPUs are packed, to leave room for large jobs; slots share cores, so they are spread."""
        kind = self._kind(need)

        def free(machine: Machine) -> int:
            return len(set(machine.devices[kind]) - taken)

        able = [each for each in self._machines if each.is_up and each.serves(need)]
        return sorted(
            (each for each in able if free(each) >= need.count(kind)),
            key=lambda each: free(each) if kind == "cuda" else -free(each) / len(each.devices[kind]),
        )

    def _grant(self, machine: Machine, need: Need, taken: set[str]) -> Grant:
        kind = self._kind(need)
        return Grant(
            machine.name, [each for each in machine.devices[kind] if each not in taken][: need.count(kind)]
        )
