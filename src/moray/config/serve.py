"""Settings of `moray serve`: the ranks' settings plus those of the HTTP ingress."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, SecretStr, field_validator, model_validator

from moray.config.engine import EngineConfig, Seconds
from moray.config.observability import LoggingConfig, LogLevel, ProfilerConfig

Key = Annotated[SecretStr, Field(min_length=1)]
ToolParser = Literal[
    "auto", "none", "granite", "hermes", "qwen3_coder", "qwen3_xml", "openai", "deepseek_v3", "deepseek_v31",
    "deepseek_v32", "mistral", "llama4_json", "llama3_json", "llama4_pythonic", "pythonic", "glm45", "glm47",
    "minimax_m2", "kimi_k2", "deepseek_v4",
]  # fmt: skip
ReasoningParser = Literal[
    "auto", "none", "qwen3", "deepseek_r1", "deepseek_v3", "openai_gptoss", "glm45", "glm47", "minimax_m2",
    "minimax_m2_append_think", "kimi_k2", "deepseek_v4",
]  # fmt: skip


class ServeConfig(EngineConfig):
    host: str = Field("127.0.0.1", min_length=1)
    """The address to listen on."""
    port: int = Field(8000, ge=1, le=65535)
    """The port to listen on."""
    served_model_name: list[str] = Field([])
    """The model's names in the API; replies carry the first. Default: MODEL as given."""
    api_key: list[Key] = Field([])
    """Keys that clients send as bearer tokens. Falls back to MORAY_API_KEY, then VLLM_API_KEY."""
    admin_key: Key | None = None
    """The only key for the routes that change the deployment. Falls back to MORAY_ADMIN_KEY."""
    allowed_origins: list[str] = Field([])
    """Origins whose web pages may call the API, or `*`."""
    allowed_hosts: list[str] = Field([])
    """Names that clients may call a loopback server by, besides `localhost`, such as a gateway's; or `*`."""
    api_server_count: PositiveInt = 1
    """Ingress replicas. They share the port."""

    chat_template: str | None = None
    """A Jinja file, or the template itself. Default: the model's."""
    default_chat_template_kwargs: dict[str, Any] = Field({})
    """Variables for the chat template, as JSON; a request's own take precedence."""
    enable_auto_tool_choice: bool = True
    """Let the model decide whether to call a tool."""
    tool_call_parser: ToolParser = "auto"
    """How the model writes tool calls. `auto` goes by its tokenizer."""
    reasoning_parser: ReasoningParser = "auto"
    """How the model marks its reasoning. `auto` goes by its tokenizer."""
    generation_config: Literal["auto", "vllm"] = "auto"
    """`auto` takes sampling defaults from the model's generation_config.json; `vllm` ignores them."""

    max_logprobs: NonNegativeInt = 20
    """The most alternatives that a request may ask for at each token."""
    max_request_bytes: PositiveInt = 16 * 2**20
    """The largest request body."""
    max_queued_requests: NonNegativeInt = 4096
    """Sequences that each ingress replica accepts beyond what the ranks run at once; more get a 429."""
    recovery_timeout: Seconds = 300
    """Seconds that a request waits for a group to recover before it gets a 503."""
    shutdown_timeout: Annotated[float, Field(ge=0)] = 60
    """Seconds that open requests get to finish, on SIGTERM or `moray drain`."""

    metrics_prefix: str = Field("moray_", pattern=r"^[A-Za-z_][A-Za-z0-9_:]*$")
    """Of the metrics that vLLM has too. `vllm:` keeps its dashboards and autoscalers working."""
    metrics_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """Also serve /metrics on this port of the controller's node, as one target for the whole deployment."""
    log_level: LogLevel | None = None
    """The least level that is logged. Default: `info`."""
    logging_config: LoggingConfig = LoggingConfig()
    """The log's format and level, as JSON or as dotted keys."""
    disable_uvicorn_access_log: bool = False
    """Log no line for each request."""
    uvicorn_log_level: LogLevel = "info"
    """The least level of the access log. `warning` keeps only the requests that fail with a 5xx."""
    disable_access_log_for_endpoints: str = ""
    """Paths, separated by commas, whose requests are not logged. Probes and scrapes need no entry."""
    disable_log_stats: bool = False
    """Log no periodic line of throughput, queue and cache."""
    otlp_traces_endpoint: str | None = Field(None, min_length=1)
    """The OpenTelemetry collector that gets a trace of each request. Needs the `otel` extra."""
    profiler_config: ProfilerConfig = ProfilerConfig()
    """What /start_profile records and where to, as JSON or as dotted keys."""

    @model_validator(mode="before")
    @classmethod
    def _read_keys_from_environment(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        # A key that comes from a file, as a Kubernetes secret does, often ends in a newline.
        key = (os.environ.get("MORAY_API_KEY") or os.environ.get("VLLM_API_KEY", "")).strip()
        admin = os.environ.get("MORAY_ADMIN_KEY", "").strip()
        return values | {
            "api_key": values.get("api_key") or ([key] if key else []),
            "admin_key": (admin or None) if values.get("admin_key") is None else values["admin_key"],
        }

    @field_validator("allowed_origins")
    @classmethod
    def _spell_origins_as_browsers_do(cls, origins: list[str]) -> list[str]:
        origins = [origin.strip().lower().rstrip("/") for origin in origins]
        for origin in origins:
            if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*,\s]+", origin):
                raise ValueError(f"{origin} is not an origin, such as https://chat.example or http://localhost:3000")
        return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin) for origin in origins]

    @field_validator("allowed_hosts")
    @classmethod
    def _check_hosts(cls, hosts: list[str]) -> list[str]:
        hosts = [host.strip().lower().removesuffix(".") for host in hosts]
        for host in hosts:
            if not re.fullmatch(r"\*|[\w.-]+|\[[0-9a-f:.]+\]|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*", host):
                raise ValueError(f"{host} is not a host's name, such as llm.example; leave out the scheme and the port")
        return [host.strip("[]") for host in hosts]

    @model_validator(mode="after")
    def _check_clashes(self) -> Self:
        if self.admin_key in self.api_key:
            raise ValueError("--admin-key must differ from every --api-key")
        if self.metrics_port == self.port:
            raise ValueError("--metrics-port must differ from --port, which serves /metrics anyway")
        return self

    @property
    def model_names(self) -> list[str]:
        return self.served_model_name or [self.model]

    @property
    def log_settings(self) -> LoggingConfig:
        return self.logging_config.model_copy(update={"log_level": self.log_level or self.logging_config.log_level})

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"
