from pydantic import Field

from rollouts.schema import Settings


class RemoteModel(Settings):
    """A model behind an OpenAI-compatible URL."""

    url: str = Field(pattern=r"^https?://\S+$", max_length=2000)
    """The base URL of an OpenAI-compatible server, such as `http://127.0.0.1:8001/v1`."""
    model: str = Field(min_length=1, max_length=500)
    """The model to ask for."""
    api_key_secret: str | None = None
    """The name of the environment's secret that holds the server's key."""
    max_tokens: int = Field(4096, ge=1, le=1_000_000)
    """The longest reply, with any reasoning. One that is cut off is no demonstration."""
    temperature: float | None = Field(None, ge=0, le=10)
    """The server's own, unless set."""
    keep_reasoning: bool = False
    """Whether reasoning that the server reports apart is demonstrated too, for a model that thinks."""
    concurrency: int = Field(8, ge=1, le=256)
    """The most requests at once."""
    timeout: float = Field(300, gt=0, le=86_400)
    """Seconds that one request may take."""
