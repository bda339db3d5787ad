"""Settings of `moray serve`: the ranks' settings plus those of the HTTP ingress."""

from pydantic import Field

from moray.config.engine import EngineConfig


class ServeConfig(EngineConfig):
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(8000, ge=1, le=65535)
    """The port to listen on."""
    served_model_name: str | None = None
    """The model's name in the API. Default: MODEL as given."""
