"""The results as Markdown: the targets, and then every measurement."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev

from benchmarks.speed.results import Measurement, Results

AGAINST_TRL = {"routing": 12.0, "reasoning": 2.2, "agent": 8.0, "long": 10.0}
ASYNC_GAIN = 1.7
MATMUL_SHARE = 0.7
OVERHEAD = 0.05
SCALED = {
    **{each: ("scaling", f"scaling-{each}") for each in ("steps", "groups", "turns")},
    "rollouts of 50 turns, which overflow the KV cache": ("scaling-cached", "scaling-uncached"),
    "prompt": ("medium", "long"),
}
SCALING_NOISE = 0.1

Row = tuple[str, str, str, bool]
"""What is measured, the figure, its target, and whether that is met."""


def report(results: Results) -> str:
    machine = results.machine
    rows = [*_against_trl(results), *_against_itself(results), *_scaling(results.measurements)]
    lines = [
        f"{machine['hardware']}. Float32 matrix products: {machine['matmul_flops'] / 1e9:.0f} GFLOP/s.",
        "\n| Work | Measured (± one standard error) | Target | Met |\n|---|---|---|---|",
        *(
            f"| {what} | {figure} | {target} | {'yes' if met else 'NO'} |"
            for what, figure, target, met in rows
        ),
        "\n| Measurement | Steps | Seconds a step (± s.d.) | CPU seconds a step | Sampling, learning, waiting "
        "| Tokens a rollout | Tokens that the learner computes | Peak, MiB |\n|---|---|---|---|---|---|---|---|",
        *(_details(name, each) for name, each in sorted(results.measurements.items())),
    ]
    return "\n".join(lines)


def _against_trl(results: Results) -> Iterator[Row]:
    found = results.measurements
    for work, target in AGAINST_TRL.items():
        ours, trl = found.get(f"{work}/service"), results.of_trl(work)
        if not (ours and trl):
            continue
        theirs, *others = trl
        gain = theirs.seconds / ours.seconds
        figure = f"{_ratio(theirs, ours)}: {ours.seconds:.2f} s against {theirs.seconds:.2f} s"
        if unskipped := found.get(f"{work}-unskipped/service"):
            figure += (
                f". {fmean(ours.series('flat_share')):.0%} of groups were flat: skipping them gives "
                f"{_ratio(unskipped, ours)}, and the rest {_ratio(theirs, unskipped)}"
            )
        figure += "".join(f". {_ratio(other, ours)} against {other.label}" for other in others)
        yield f"{work.capitalize()} against TRL", figure, f"{target:g}x", gain >= target
        if work == "reasoning":
            least = min(each.peak_mb for each in trl)
            share = ours.peak_mb / least
            figure = f"{share:.2f} of TRL's least: {ours.peak_mb:,.0f} MiB against {least:,.0f} MiB"
            yield "Peak memory on reasoning", figure, "At most TRL's", share <= 1


def _against_itself(results: Results) -> Iterator[Row]:
    found = results.measurements
    if (waiting := found.get("async-off/service")) and (ahead := found.get("async-on/service")):
        idle = fmean(waiting.phase("waiting"))
        figure = f"{_ratio(waiting, ahead)}, where a synchronous step "
        figure += f"computes for {waiting.seconds - idle:.1f} s and waits for {idle:.1f} s"
        yield (
            "Async against `max_staleness: 0`",
            figure,
            f"{ASYNC_GAIN}x",
            waiting.seconds / ahead.seconds >= ASYNC_GAIN,
        )
    if reasoning := found.get("reasoning/service"):
        work = [(step["flops"] or 0, step["phase_seconds"]["learning"]) for step in reasoning.steps]
        rate, peak = (
            sum(flops for flops, _ in work) / sum(time for _, time in work),
            results.machine["matmul_flops"],
        )
        error = _error([flops / time / peak for flops, time in work])
        figure = f"{rate / peak:.0%}{_plus_minus(error, '.0%')}: {rate / 1e9:.0f} GFLOP/s"
        yield "Learner's share of the matrix rate", figure, f"{MATMUL_SHARE:.0%}", rate / peak >= MATMUL_SHARE
    if (service := found.get("overhead/service")) and (bare := found.get("overhead/bare")):
        pairs = zip(service.series("step_seconds"), bare.series("step_seconds"), strict=False)
        slower, error = (
            service.seconds / bare.seconds - 1,
            _error([(one - other) / bare.seconds for one, other in pairs]),
        )
        same = service.series("tokens_computed") == bare.series("tokens_computed")
        figure = f"{slower:+.1%}{_plus_minus(error, '.1%')}, on {'the same' if same else 'DIFFERENT'} tokens"
        yield "Service against the bare loop", figure, f"Under {OVERHEAD:.0%} slower", slower < OVERHEAD


def _scaling(found: dict[str, Measurement]) -> Iterator[Row]:
    for scaled, names in SCALED.items():
        small, large = (found.get(f"{name}/service") for name in names)
        if small and large:
            time, tokens, flops = (
                sum(large.series(metric)) / sum(small.series(metric))
                for metric in ("step_seconds", "tokens_computed", "flops")
            )
            memory = large.peak_mb / small.peak_mb
            figure = f"Time {time:.1f}x, memory {memory:.2f}x; tokens {tokens:.1f}x, FLOPs {flops:.1f}x"
            met = max(time, memory) <= max(tokens, flops) * (1 + SCALING_NOISE)
            yield (
                f"Ten times the {scaled}",
                figure,
                f"No faster than the work, within {SCALING_NOISE:.0%}",
                met,
            )


def _details(name: str, measured: Measurement) -> str:
    seconds, cpu = measured.series("step_seconds"), measured.series("cpu_seconds")
    phases = ("sampling", "learning", "waiting") if "phase_seconds" in measured.steps[0] else ()
    cells = (
        f"{name.partition('/')[0]}: {measured.label or name.partition('/')[2]}",
        str(len(seconds)),
        f"{measured.seconds:.2f}{_plus_minus(stdev(seconds) if len(seconds) > 1 else None, '.2f')}",
        f"{fmean(cpu):.2f}" if cpu else "",
        ", ".join(f"{fmean(measured.phase(phase)):.2f}" for phase in phases),
        f"{fmean(measured.series('length_mean')):.1f}",
        f"{fmean(computed):,.0f}" if (computed := measured.series("tokens_computed")) else "",
        f"{measured.peak_mb:,.0f}",
    )
    return f"| {' | '.join(cells)} |"


def _ratio(slow: Measurement, fast: Measurement) -> str:
    ratio = slow.seconds / fast.seconds
    errors = [_error([time / side.seconds for time in side.series("step_seconds")]) for side in (slow, fast)]
    error = None if None in errors else ratio * math.hypot(*filter(None, errors))
    return f"{ratio:.2f}x{_plus_minus(error, '.2f')}"


def _error(values: Sequence[float]) -> float | None:
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def _plus_minus(spread: float | None, form: str) -> str:
    return "" if spread is None else f" ± {spread:{form}}"
