import asyncio
import statistics

import pytest

import coppice

pytestmark = pytest.mark.full


def test_a_sweep_from_the_command_line_is_read_and_repeated_by_the_client(instance, tiny_model, tmp_path):
    environment, path = instance.create_environment("seeds"), tmp_path / "sweep.yaml"
    small = "steps: 50, groups_per_step: 2, group_size: 4, sampling: {max_tokens: 6}"
    path.write_text(f"environment: {environment}\nconfig: {{model: {tiny_model}, {small}}}")
    options = ["run", path, "--set", "steps=1", "--grid", "seed=1,2", "--key", "seeds"]
    done = instance.command(*options, timeout=300)
    assert done.returncode == 0, done.stderr

    with coppice.Client(instance.url, instance.token) as client:
        sweep = client.sweep(int(instance.command(*options, "--detach").stdout))
        runs = sweep.runs()
        assert [(run.record["config"]["seed"], run.record["step"]) for run in runs] == [(1, 1), (2, 1)]
        last = [run.evals()[-1]["reward_mean"] for run in runs]
        assert f"{statistics.mean(last):.3f} ± {statistics.stdev(last):.3f} (n=2)" in done.stdout
        rewards = [run.metrics()[0]["reward_mean"] for run in runs]
        assert sweep.curves("reward_mean")[0]["std"] == [pytest.approx(statistics.stdev(rewards))]
        with pytest.raises(coppice.ApiError, match="at most 100"):
            client.launch_sweep(environment, {"model": "m"}, grid={"seed": range(10**12)})

    async def launch_and_stop():
        async with coppice.AsyncClient(instance.url, instance.token) as client:
            sweep = await client.launch_sweep(
                environment, {"model": str(tiny_model), "steps": 100_000}, grid={"seed": range(3)}
            )
            await sweep.stop()
            await sweep.wait(progress=False, timeout=120)
            return [run.status for run in await sweep.runs()]

    assert asyncio.run(launch_and_stop()) == ["stopped"] * 3
