"""Settings of the ranks: what `moray.LLM` takes, and the larger part of what `moray serve` takes."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from moray.config.autoscaling import AutoscalingConfig
from moray.config.base import Settings
from moray.config.eplb import EplbConfig
from moray.config.speculation import SpeculativeConfig

Fraction = Annotated[float, Field(gt=0, le=1)]
Seconds = Annotated[float, Field(gt=0)]
TransportName = Literal["auto", "naive", "alltoall", "deepep_high_throughput", "deepep_low_latency", "pplx", "nvshmem"]
ExpertsName = Literal["auto", "torch", "moray", "flashinfer_cutlass", "flashinfer_trtllm", "flashinfer_cutedsl"]


class EngineConfig(Settings):
    model: str = Field(min_length=1)
    """A Hugging Face Hub id, or a folder that holds a checkpoint."""
    revision: str | None = None
    """The branch, tag or commit on the Hub. It is resolved once, at the start."""
    download_dir: str | None = None
    """Where downloads are kept. Default: the Hub's cache."""
    trust_remote_code: bool = False
    """Accepted, and does nothing: no repository's code ever runs."""
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    """`dummy` reads only the config and draws random weights."""
    hf_overrides: dict[str, Any] = Field({})
    """Changes to the model's config.json, as JSON or dotted keys; for example YaRN, for a longer context."""
    skip_tokenizer_init: bool = False
    """Run without a tokenizer: prompts are ids, and tokens print as `token_id:N`."""

    ray_address: str | None = None
    """Join this Ray cluster. Default: start a private one on this machine."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes GPUs when the cluster has any."""
    data_parallel_size: PositiveInt | None = None
    """Attention replicas in all. Default: as many as the GPUs hold, or 1 on CPUs."""
    tensor_parallel_size: PositiveInt = 1
    """Ranks per attention replica. There are DP x TP ranks in all."""
    expert_parallel_size: PositiveInt | None = None
    """Ranks per expert group. Default: all ranks."""
    enable_expert_parallel: Literal[True] = True
    """Accepted; experts are always sharded."""
    gpus_per_rank: Fraction = 1.0
    """With 0.5, two ranks share a card and its memory budget."""
    all2all_backend: TransportName = "auto"
    """How tokens travel between ranks. Falls back to VLLM_ALL2ALL_BACKEND."""
    force_all2all: bool = False
    """Send a lone rank's tokens through --all2all-backend too, to try or to time a group's path on one card."""
    dispatch_format: Literal["auto", "bf16", "fp8", "fp8_tensor", "fp8_row", "fp8_group", "mxfp8", "nvfp4"] = "auto"
    """What tokens are quantised to on their way to the experts. VLLM_DEEPEPLL_NVFP4_DISPATCH=1 means `nvfp4`."""
    all2all_max_tokens: PositiveInt | None = None
    """Tokens that a rank sends at once; larger steps go in rounds. Default: what suits the transport."""
    moe_backend: ExpertsName = "auto"
    """The expert kernels. `auto` is `torch` on CPUs, and `moray` on GPUs from Hopper on."""
    enable_dbo: bool = False
    """Run a large step as two micro-batches, so that one computes while the other's tokens travel."""
    dbo_prefill_token_threshold: Annotated[int, Field(ge=2)] = 512
    """With --enable-dbo, the tokens that some rank must have in a step with prompts for it to be split."""
    dbo_decode_token_threshold: Annotated[int, Field(ge=2)] = 128
    """The same for a step of decodes alone."""
    enable_eplb: bool = False
    """Move and replicate experts by their load while serving."""
    eplb_config: EplbConfig = EplbConfig()
    """Settings of expert load balancing, as JSON or dotted keys."""

    autoscaling_config: AutoscalingConfig = AutoscalingConfig()
    """Add and remove whole expert groups as the load changes, as JSON or dotted keys. Needs --expert-parallel-size."""

    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """Of activations and unquantised weights. `auto` is bfloat16 on GPUs and float32 on CPUs."""
    quantization: Literal["fp8", "mxfp4", "nvfp4"] | None = None
    """Quantise a 16-bit checkpoint's experts on load. Quantised checkpoints are detected."""
    moe_activations: Literal["auto", "bf16", "fp8"] = "auto"
    """The experts' inputs: as the checkpoint declares, not quantised, or FP8."""
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    """`auto` is the type of the activations; `fp8` is E4M3, with the checkpoint's scales if it has any."""
    deterministic: bool = False
    """Give a request the same bits whatever the batch, the number of ranks or the placement."""
    seed: NonNegativeInt | None = None
    """Makes the requests that bring no seed repeat at each start, and seeds dummy weights. Default: fresh seeds."""
    enforce_eager: bool = False
    """Capture no CUDA graphs."""
    speculative_config: SpeculativeConfig = SpeculativeConfig()
    """Guess tokens ahead and verify them, which changes no output; as JSON or dotted keys."""

    max_model_len: Annotated[int, Field(ge=2)] | None = None
    """Prompt plus output tokens of a request. Default, and `auto`: the model's limit, or what the KV cache holds."""
    max_num_seqs: PositiveInt = 256
    """Requests that run at once on each rank."""
    scheduling_policy: Literal["fcfs", "priority"] = "fcfs"
    """A request's `priority` always orders it among those of its API key, and with `priority` across keys too."""
    max_num_batched_tokens: PositiveInt | None = None
    """Tokens in one step of one rank. Default: 8192 on GPUs, 512 on CPUs."""
    gpu_memory_utilization: Fraction = 0.9
    """The share of each card that its ranks may use; the KV cache takes what the rest leaves."""
    kv_cache_memory_bytes: PositiveInt | None = None
    """The size of each rank's KV cache. Default: from free memory."""
    enable_prefix_caching: bool = True
    """Reuse the KV cache of earlier requests that began with the same tokens."""

    placement_timeout: Seconds = 10
    """Seconds to wait for the cluster to have room. Raise it when nodes join late or are autoscaled."""
    step_timeout: Seconds = 120
    """Seconds that a step may take before the rank that holds it up is replaced."""
    startup_timeout: Seconds = 3600
    """Seconds that a rank waits for its peers to load and warm up, and that a replacement may take to."""
    max_takeover_bytes: NonNegativeInt | None = None
    """The most memory that a rank adds for the experts of ranks that are gone. Default: what its KV cache can spare."""
    enable_standby: bool = True
    """Under DeepEP and `pplx`, keep a second process beside each rank, which takes over its weights after a loss."""

    @model_validator(mode="before")
    @classmethod
    def _accept_vllm_spellings(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        name = values.get("all2all_backend") or os.environ.get("VLLM_ALL2ALL_BACKEND") or "auto"
        name = str(name).strip().lower()
        if os.environ.get("VLLM_DEEPEPLL_NVFP4_DISPATCH") == "1":
            values = {"dispatch_format": "nvfp4"} | values
        return values | {"all2all_backend": "naive" if name == "allgather_reducescatter" else name}

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        tp_size, group = self.tensor_parallel_size, self.expert_parallel_size
        ranks = (self.data_parallel_size or 0) * tp_size
        if group and group % tp_size:
            raise ValueError(f"--expert-parallel-size {group} is no multiple of --tensor-parallel-size {tp_size}")
        if ranks and group and ranks % group:
            raise ValueError(f"--expert-parallel-size {group} does not divide the {ranks} ranks into whole groups")
        if self.force_all2all and self.all2all_backend == "auto":
            raise ValueError("--force-all2all needs a transport: name one with --all2all-backend")
        if self.device == "cpu" and self.gpus_per_rank != 1:
            raise ValueError("--gpus-per-rank needs GPUs, and the ranks run on CPUs")
        if self.device == "cuda" and self.dtype == "float32":
            raise ValueError("--dtype float32 runs on CPUs only: use bfloat16, or --device cpu")
        return self

    @model_validator(mode="after")
    def _check_autoscaling(self) -> Self:
        if not self.autoscales:
            return self
        if self.expert_parallel_size is None:
            raise ValueError("autoscaling adds whole expert groups, so give their size with --expert-parallel-size")
        groups = self.autoscaling_config.min_groups
        replicas = groups * self.expert_parallel_size // self.tensor_parallel_size
        if self.data_parallel_size not in (None, replicas):
            raise ValueError(
                f"autoscaling starts with `min_groups`, which is {groups}: "
                f"leave --data-parallel-size out, or make it {replicas}"
            )
        return self

    def settle(self, gpus: int) -> Self:
        """Fill in the defaults that depend on the cluster, which has `gpus` cards."""
        cuda = self.device == "cuda" or (self.device == "auto" and gpus > 0)
        tp_size = self.tensor_parallel_size
        if self.data_parallel_size:
            ranks = self.data_parallel_size * tp_size
        elif self.autoscales:
            ranks = self.autoscaling_config.min_groups * self.group_size
        else:  # as many whole groups as the GPUs hold, and at least one
            fitting = gpus * self.ranks_per_gpu if cuda else 0
            group = self.expert_parallel_size or tp_size
            ranks = max(fitting // group, 1) * group
        dtype = self.dtype
        if dtype == "auto":
            dtype = "bfloat16" if cuda else "float32"
        return self.parse(
            self.model_dump()
            | {
                "device": "cuda" if cuda else "cpu",
                "dtype": dtype,
                "data_parallel_size": ranks // tp_size,
                "expert_parallel_size": self.expert_parallel_size or ranks,
                "max_num_batched_tokens": self.max_num_batched_tokens or (8192 if cuda else 512),
            }
        )

    def for_group(self, ranks: int) -> Self:
        """Settled settings as one expert group of that size sees them."""
        sizes = {"data_parallel_size": ranks // self.tensor_parallel_size, "expert_parallel_size": ranks}
        return self.model_copy(update={**sizes, "autoscaling_config": AutoscalingConfig()})

    @property
    def autoscales(self) -> bool:
        return self.autoscaling_config.max_groups is not None

    @property
    def ranks_per_gpu(self) -> int:
        return int(1 / self.gpus_per_rank + 1e-6)

    @property
    def ranks(self) -> int:
        return _settled(self.data_parallel_size) * self.tensor_parallel_size

    @property
    def group_size(self) -> int:
        return _settled(self.expert_parallel_size)

    @property
    def exchanges_tokens(self) -> bool:
        """Tokens reach the experts through an all2all."""
        return self.group_size > 1 or self.force_all2all

    @property
    def token_budget(self) -> int:
        return _settled(self.max_num_batched_tokens)

    @property
    def sequences(self) -> int:
        """The most that run at once on a rank."""
        return min(self.max_num_seqs, self.token_budget)

    @property
    def round_tokens(self) -> int:
        """Bounds the rows that can land on one rank, and so its memory, whatever the group's size."""
        default = self.token_budget if self.group_size == 1 else max(32768 // self.group_size, 1)
        return min(self.all2all_max_tokens or default, self.token_budget)


def _settled(value: int | None) -> int:
    assert value is not None, "EngineConfig.settle has not been called"
    return value
