"""Reads the few steps and evaluations that rules and answers need, however long the run is."""

from django.db.models import Q

from trainer.config.changes import Effect
from webapp.insights.rules import STRETCH, Window
from webapp.insights.trends import Record
from webapp.runs.models import Run

EXACT_GAP, HALF_PRECISION_GAP, QUANTISED_GAP = 0.01, 0.06, 0.2


def steps_within(run: Run, *spans: tuple[int, int]) -> list[Record]:
    """In order, both ends included."""
    within = Q(*(Q(step__range=span) for span in spans), _connector=Q.OR)
    rows = run.steps.filter(within, step__lte=run.step).order_by("step")
    return [{**metrics, "step": step} for step, metrics in rows.values_list("step", "metrics")]


def window_of(run: Run) -> Window:
    rescored = run.changes.filter(effect=Effect.SCORING).last()
    first = rescored.step + 1 if rescored else 1  # Earlier steps had another reward.
    steps = steps_within(
        run, (first, first + STRETCH - 1), (max(first, run.step - 3 * STRETCH + 1), run.step)
    )
    specs = run.environments.values_list("revision__spec", flat=True)
    rewards = [each for spec in specs for each in spec["rewards"]]
    weighted = {each["name"] or each["kind"] for each in rewards if each["weight"]}
    watched = sorted({each["name"] or each["kind"] for each in rewards} - weighted)
    groups, supervised = run.config.get("groups_per_step", 1), run.is_supervised
    return Window(steps, groups, _rounding_gap(run), watched, bool(weighted) and not supervised, supervised)


def first_and_latest_evaluation(run: Run) -> list[Record]:
    """Of those with a reward: none, one or two."""
    scored = run.evaluations.filter(attempt__gte=run.unchanged_since(Effect.SCORING)).exclude(
        reward_mean=None
    )
    ends = (scored.order_by(order).first() for order in ("step", "-step"))
    return list({each.step: each.summary() for each in ends if each}.values())


def _rounding_gap(run: Run) -> float:
    config, engine = run.config, run.config["engine"]
    vllm = engine["vllm"]
    if vllm["kv_cache_dtype"] != "auto":
        return QUANTISED_GAP
    is_elsewhere = run.is_separate and config["device"] != "cpu"
    may_have_gpu = is_elsewhere or any("/cpu" not in device for device in run.devices)
    wide = ("float32",) if may_have_gpu else ("float32", "auto")
    # `auto` takes vLLM, and with it half precision, only for a GPU or a server that is named.
    is_torch = engine["kind"] == "torch" or (engine["kind"] == "auto" and not (may_have_gpu or vllm["urls"]))
    # The torch engine rounds a base as the learner does, unless each settles `auto` on a device of its own.
    base = config.get("base_weights", "float32") if config.get("lora") else "float32"
    has_same_base = base in wide or (is_torch and not (is_elsewhere and base == "auto"))
    is_exact = config["precision"] in wide and has_same_base and (is_torch or vllm["dtype"] == "float32")
    return EXACT_GAP if is_exact else HALF_PRECISION_GAP
