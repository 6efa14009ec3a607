"""Tests wait for conditions, and never for a time in which something ought to have happened."""

import asyncio
import time

import psutil


def wait_until(condition, seconds, describe):
    """The condition's first true value. `describe` is text, or a function that gives it at the deadline."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"After {seconds} s: {describe() if callable(describe) else describe}")
        time.sleep(0.1)
    return value


async def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not await asyncio.to_thread(condition):
        assert time.monotonic() < deadline
        await asyncio.sleep(0.02)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
