"""The run that faults happen to, and what must be true of it at its end."""

from collections import Counter, namedtuple

from tests.faults.stack import PATIENCE_SECONDS, name_of
from tests.support.instance import ENDED, ROWS, VOWELS
from tests.support.waiting import wait_until

GROUPS_PER_STEP, GROUP_SIZE, EPOCHS, EVALUATE_EVERY = 2, 4, 4, 12
STEPS = EPOCHS * len(ROWS) // GROUPS_PER_STEP
# Random delays, so that groups finish out of order and are in flight at most moments.
REWARD = f"import random, time\n{VOWELS.rstrip()} + (time.sleep(random.uniform(0, 0.08)) or 0)"
State = namedtuple("State", "status step attempt worker phase error")


class Missed(Exception):
    """The run reached its end before the fault could strike."""


class Victim:
    def __init__(self, stack, environment, model, seed, *, separate):
        self.stack, self.model, self.separate = stack, model, separate
        self.id = stack.launch(
            environment,
            model,
            seed=seed,
            steps=STEPS,
            groups_per_step=GROUPS_PER_STEP,
            group_size=GROUP_SIZE,
            placement="separate" if separate else "colocated",
            checkpoints={"every": 3},
            max_restarts=20,  # Several faults may strike before it reaches a new checkpoint.
            eval={"every": EVALUATE_EVERY},
        )

    @property
    def state(self):
        return State(
            *self.stack.ask(f"SELECT {', '.join(State._fields)} FROM runs_run WHERE id = %s", self.id)[0]
        )

    @property
    def steps_made(self):
        """By all its attempts."""
        return self.stack.ask("SELECT count(*) FROM runs_step WHERE run_id = %s", self.id)[0][0]

    def wait(self, condition, what):
        """The condition's first true value. Raises `Missed` if the run succeeds before."""

        def reached():
            state = self.state
            self.stack.alive()  # So that no process goes unseen.
            if value := condition():
                return value
            if state.status == "succeeded":
                raise Missed
            assert state.status not in ENDED, f"Waiting for {what}, it {state.status}: {state.error}"
            return None

        return wait_until(reached, PATIENCE_SECONDS, lambda: f"still waiting for {what}: {self.state}")

    def wait_for_steps(self, count):
        goal = self.steps_made + count
        self.wait(lambda: self.steps_made >= goal, f"{count} more steps")

    def checkpoints(self, *, damaged=False):
        """The step of each, by its path. The newest comes first."""
        sql = "SELECT relative_path, step FROM runs_checkpoint WHERE run_id = %s AND superseded = %s ORDER BY 2 DESC"
        return dict(self.stack.ask(sql, self.id, damaged))

    def learner(self):
        return self._newest("runs.run")

    def collector(self):
        return self._newest("runs.part")

    def _newest(self, model):
        found = self.wait(
            lambda: self.stack.alive("webapp.execution.child", model), f"the process of a {model}"
        )
        return max(found, key=lambda each: each.create_time())

    def check_ending(self):
        stack = self.stack
        self.wait(lambda: self.state.status == "succeeded", "its end")
        wait_until(lambda: not self._processes(), PATIENCE_SECONDS, self._processes)

        shown = [each["step"] for each in stack.results(f"runs/{self.id}/metrics/")]
        assert shown == list(range(1, STEPS + 1)), f"Steps are not shown once each: {shown}"
        evaluated = [each["step"] for each in stack.results(f"runs/{self.id}/evals/")]
        assert evaluated == list(range(0, STEPS + 1, EVALUATE_EVERY)), f"It shows evaluations at {evaluated}"
        self._check_tasks()

        ledger = stack.get(f"runs/{self.id}/ledger/")
        fates = {entry["fate"]: entry["rollouts"] for entry in ledger["entries"]}
        consumed = sum(fates[fate] for fate in ("trained", "stale", "flat", "unscored", "left_out"))
        assert (ledger["unaccounted"], fates["pending"]) == (0, 0), f"The ledger does not balance: {ledger}"
        assert consumed == STEPS * GROUPS_PER_STEP * GROUP_SIZE, f"The ledger miscounts: {fates}"

        [(events, last)] = stack.ask("SELECT count(*), max(seq) FROM runs_event WHERE run_id = %s", self.id)
        assert events == last, "Its events have gaps."
        folder = stack.disk / str(self.id)
        kept = self.checkpoints()
        stored = {str(each.relative_to(folder)) for each in (folder / "checkpoints").iterdir()}
        stored -= self.checkpoints(damaged=True).keys()
        assert max(kept.values()) == STEPS and stored == set(kept), f"It lists {kept}, and stores {stored}"

    def _check_tasks(self):
        consumed = set()
        for step in range(1, STEPS + 1):
            rollouts = self.stack.results(f"runs/{self.id}/rollouts/", step=step)
            assert len(rollouts) == GROUPS_PER_STEP * GROUP_SIZE, (
                f"Step {step} shows {len(rollouts)} rollouts"
            )
            consumed |= {(each["group"], each["task"]) for each in rollouts}
        draws = dict(self.stack.ask("SELECT id, draw FROM trajectories_group WHERE run_id = %s", self.id))
        played = Counter((draws[group] // len(ROWS), task) for group, task in consumed)
        due = Counter((epoch, task) for epoch in range(EPOCHS) for task in range(len(ROWS)))
        assert played == due, f"By epoch and task, skipped: {list(due - played)}; twice: {list(played - due)}"

    def _processes(self):
        """All but the service's own."""
        service = {*self.stack.alive("webapp.cli"), *self.stack.alive("webapp.local.web")}
        service |= {*self.stack.alive("webapp.local.guard"), self.stack.server("valkey", "redis")}
        service |= set(self.stack.alive("webapp.execution.fork_server"))
        others = set(self.stack.alive()) - service
        return [each for each in others if not name_of(each).startswith("postgres")]
