"""The Python client of Coppice. Start with `Client()`, or `AsyncClient()`. Only these names are public."""

from coppice.asynchronous import AsyncClient, AsyncRun, AsyncSweep
from coppice.client import Client
from coppice.episode import AsyncEpisode, Episode
from coppice.errors import ApiError, CoppiceError, RunFailed, Unreachable
from coppice.records import Dataset, Environment
from coppice.run import Run
from coppice.sweep import Sweep

__all__ = [
    "ApiError",
    "AsyncClient",
    "AsyncEpisode",
    "AsyncRun",
    "AsyncSweep",
    "Client",
    "CoppiceError",
    "Dataset",
    "Environment",
    "Episode",
    "Run",
    "RunFailed",
    "Sweep",
    "Unreachable",
]
