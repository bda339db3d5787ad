"""What Moray makes of the flags and values of `vllm serve` that are not its own: 0.35's, and some older ones."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

SHORT = {
    "dp": "data_parallel_size", "tp": "tensor_parallel_size", "ep": "enable_expert_parallel", "q": "quantization",
    "asc": "api_server_count", "o": "optimization_level", "cc": "compilation_config", "ac": "attention_config",
    "sc": "speculative_config", "dc": "diffusion_config", "pp": "pipeline_parallel_size",
    "dcp": "decode_context_parallel_size", "pcp": "prefill_context_parallel_size", "n": "nnodes", "r": "node_rank",
    "dpa": "data_parallel_address", "dpb": "data_parallel_backend", "dpe": "data_parallel_external_lb",
    "dph": "data_parallel_hybrid_lb", "dpl": "data_parallel_size_local", "dpm": "data_parallel_multi_port_external_lb",
    "dpn": "data_parallel_rank", "dpp": "data_parallel_rpc_port", "dpr": "data_parallel_start_rank",
}  # fmt: skip

RENAMED = {
    "device_memory_utilization": "gpu_memory_utilization",
    "kv_cache_memory": "kv_cache_memory_bytes",
    "num_redundant_experts": "eplb_config.num_redundant_experts",
    "eplb_window_size": "eplb_config.window_size",
    "eplb_step_interval": "eplb_config.step_interval",
    "eplb_log_balancedness": "eplb_config.log_balancedness",
    "spec_method": "speculative_config.method",
    "spec_model": "speculative_config.model",
    "spec_tokens": "speculative_config.num_speculative_tokens",
    "kernel_config.moe_backend": "moe_backend",
    "structured_outputs_config.reasoning_parser": "reasoning_parser",
}

# Other spellings of our values. By default, the context is already the longest that fits the KV cache.
SYNONYMS: dict[str, dict[str, Any]] = {
    "kv_cache_dtype": {"fp8_e4m3": "fp8", "bfloat16": "auto"},
    "dtype": {"float": "float32", "torch.float32": "float32", "torch.bfloat16": "bfloat16"},
    "max_model_len": {"auto": None, "-1": None, "none": None},
    "max_logprobs": {"-1": 2**31},
    "quantization": {"none": None},
    "seed": {"none": None},
    "speculative_config.method": {"ngram_gpu": "ngram"}
    | dict.fromkeys(["deepseek_mtp", "glm4_moe_mtp", "glm4_moe_lite_mtp", "qwen3_next_mtp", "qwen3_5_mtp"], "mtp"),
}

# Values that name a part of vLLM, or what Moray detects. Moray uses its own part, and says so.
SUBSTITUTES: dict[str, dict[str, Any]] = {
    "load_format": dict.fromkeys(["hf", "fastsafetensors", "instanttensor", "runai_streamer"], "auto"),
    "moe_backend": dict.fromkeys(
        ["triton", "batched_triton", "triton_unfused", "cutlass", "deep_gemm", "deep_gemm_mega_moe"], "auto"
    ),
    "speculative_config.rejection_sample_method": dict.fromkeys(["strict", "probabilistic", "block"], "standard"),
    "quantization": dict.fromkeys([
        "modelopt", "modelopt_fp4", "modelopt_mixed", "compressed-tensors", "gpt_oss_mxfp4",
        "awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16",
    ]),
}  # fmt: skip

# The first setting's value holds only with the second's: an unquantised KV cache has the activations' type.
REQUIRES = {("kv_cache_dtype", "bfloat16"): ("dtype", "bfloat16")}

# These mean --enforce-eager.
NO_GRAPHS = {
    ("optimization_level", "0"),
    ("compilation_config.cudagraph_mode", "none"),
    ("compilation_config.cudagraph_mode", "0"),
}


class Rule(NamedTuple):
    accepts: Any
    """The type of the values that are accepted, and have no effect. None if there are none."""
    reason: str = ""
    """Why any other value is refused."""


def _rule(accepts: Any, names: str, reason: str = "") -> dict[str, Rule]:
    return dict.fromkeys(names.replace("-", "_").split(), Rule(accepts, reason))


def _lacks(feature: str, **names: str) -> dict[str, Rule]:
    """A feature's `switches` may be turned off, its `sizes` be 1 and its `amounts` be 0. Its `others` are refused."""
    accepts = {"switches": Off, "sizes": Literal[1], "amounts": Zero, "others": None}
    reason = f"Moray lacks {feature}"
    return {name: rule for kind in names for name, rule in _rule(accepts[kind], names[kind], reason).items()}


On, Off, Zero = Literal[True], Literal[False], Annotated[float, Field(ge=0, le=0)]
NO_PROMPTS = "prompts and replies are never logged; the access log has all the rest"

# `NAME.*` stands for those keys of a JSON flag that have no rule of their own.

# They tune parts that only vLLM has, or that matter only beside a flag that is refused.
TUNING = {
    **_rule(bool, """
        async-scheduling disable-custom-all-reduce disable-nccl-for-dp-synchronization disable-cascade-attn
        disable-hybrid-kv-cache-manager enable-flashinfer-autotune monokernel enable-batch-sharded-sampling
        enable-ep-weight-filter enable-hc-sp enable-shm-tensor-arena enable-extensible-kv-cache enable-cumem-allocator
        numa-bind scheduler-reserve-full-isl long-prefill-token-threshold-adaptive swa-bounded-replay use-replayssm
        use-tqdm-on-load shuffle-safetensors-files allow-deprecated-quantization use-fp64-gumbel dcp-q-replicate
        fail-on-environ-validation disable-frontend-multiprocessing enable-flash-late-interaction
        enable-mamba-cache-stochastic-rounding enable-mamba-shared-prefix-checkpoint cohere-is-reasoning-model
        skip-mm-profiling interleave-mm-strings disable-chunked-mm-input disable-mm-preprocessor-cache
        mm-device-do-normalize fully-sharded-loras specialize-active-lora enable-tower-connector-lora
        enable-mixed-moe-lora-format enable-moe-shared-loras enable-lora-embedding-modules
        sleep-mode-offload-cudagraph enable-nccl-comm-suspend eplb-config.enable-migration-batching"""),
    **_rule(PositiveInt, """
        block-size stream-interval async-scheduling-depth max-num-scheduled-tokens max-num-partial-prefills
        max-long-partial-prefills prefill-schedule-interval prefix-match-unit max-seq-len-to-capture dp-sync-interval
        elastic-ep-max-dp-size renderer-num-workers max-parallel-loading-workers safetensors-prefetch-num-threads
        safetensors-prefetch-block-size distributed-timeout-seconds cpu-distributed-timeout-seconds master-port
        data-parallel-rpc-port data-parallel-supervisor-port data-parallel-coordinator-startup-timeout-seconds
        dp-supervisor-probe-failure-threshold dcp-kv-cache-interleave-size cp-kv-cache-interleave-size
        mamba-block-size replayssm-buffer-len max-num-inflight-kv-loads max-async-kv-loads-per-step encoder-cache-size
        mm-shm-cache-max-object-size-mb max-loras max-lora-rank max-expert-lora-rank max-cpu-loras max-lora-cls-labels
        offload-num-in-group eplb-config.log-balancedness-interval"""),
    **_rule(NonNegativeInt, """
        max-cudagraph-capture-size long-prefill-token-threshold cache-aware-admission-window ubatch-size
        prefix-cache-retention-interval pp-microbatch-min-tokens offload-prefetch-step
        mamba-cache-philox-rounds"""),
    **_rule(NonNegativeFloat, """
        swap-space watermark cache-aware-admission-threshold dp-supervisor-probe-interval-s kv-cache-metrics-sample
        dp-supervisor-probe-timeout-s mm-processor-cache-gb mm-ipc-gpu-memory-gb mm-encoder-fp8-scale-save-margin
        video-pruning-rate"""),
    **_rule(str, """
        attention-backend linear-backend performance-mode prefix-caching-hash-algo safetensors-load-strategy
        pt-load-map-location code-revision master-addr data-parallel-address dbo-schedule dcp-comm-backend
        sparse-indexer-topk-backend gdn-prefill-backend kda-prefill-backend kda-decode-backend mamba-backend
        mamba-ssu-algorithm mamba-prefill-backend mamba-cache-dtype mamba-ssm-cache-dtype kv-offloading-backend
        offload-backend sleep-mode-backend lora-dtype jit-monitor-mode cohere-format mm-processor-cache-type
        mm-hasher-algorithm mm-shm-cache-buffer-name mm-encoder-tp-mode mm-encoder-attn-backend mm-encoder-attn-dtype
        mm-encoder-fp8-scale-path mm-encoder-fp8-scale-save-path mm-tensor-ipc mm-processor-device
        video-pruning-method lora-split-k-reduction eplb-config.communicator"""),
    **_rule(list[PositiveInt], "cudagraph-capture-sizes cuda-graph-sizes"),
    **_rule(list[str], """
        ignore-patterns numa-bind-nodes numa-bind-cpus cpu-offload-params offload-params lora-target-modules
        sleep-preserve-parameter-names"""),
    **_rule(Any, """
        compilation-config.* attention-config.* kernel-config.* ir-op-priority.* model-loader-extra-config.*
        watchdog-config.* fault-tolerance-config.* mm-processor-kwargs.* media-io-kwargs.* ec-manager-config.*
        engram-config.*"""),
    **_rule(bool, "speculative-config.enforce-eager speculative-config.disable-padded-drafter-batch"),
    **_rule(PositiveInt, "speculative-config.draft-tensor-parallel-size speculative-config.max-model-len"),
    **_rule(str, """
        speculative-config.attention-backend speculative-config.moe-backend speculative-config.draft-sample-method"""),
    **_rule(Literal[0, 1, 2, 3], "optimization-level compilation-config"),
    **_rule(Literal["auto", "vllm", "transformers"], "model-impl"),
    **_rule(Literal["auto", "guidance", "xgrammar", "outlines"], """
        guided-decoding-backend structured-outputs-config.backend"""),
}  # fmt: skip

# With the accepted values, they ask for what Moray does anyway.
ALREADY_SO = {
    **_rule(bool, "language-model-only"),
    **_rule(On, "enable-prompt-tokens-details", "`usage` always has the cached tokens"),
    **_rule(On, "enable-elastic-ep", "/scale_elastic_ep is always served; guard it with --admin-key"),
    **_rule(On, "kv-cache-metrics", "the ages of the KV cache's pages are always sampled"),
    **_rule(On, "enable-fault-tolerance", "a lost rank is always replaced"),
    **_rule(On, "enable-chunked-prefill", "prompts always run in chunks, of up to --max-num-batched-tokens"),
    **_rule(On, "enable-reasoning", "use --reasoning-parser none"),
    **_rule(On, "exclude-tools-when-tool-choice-none", "with tool_choice none, the prompt never holds the tools"),
    **_rule(Literal["ray", "mp", "uni"], "distributed-executor-backend data-parallel-backend", "ranks run on Ray"),
    **_rule(Literal["auto", "generate"], "runner task", "Moray lacks embeddings and scoring"),
    **_rule(Literal["auto", "none"], "convert", "Moray lacks embeddings and scoring"),
    **_rule(
        Literal["auto", "hf", "deepseek_v32", "deepseek_v4"], "tokenizer-mode", "only Hugging Face's files are read"
    ),
    **_rule(Literal["auto", "hf"], "config-format", "only Hugging Face's files are read"),
    **_rule(Literal["auto", "string"], "chat-template-content-format", "a template gets each content as a string"),
    **_rule(Literal["assistant"], "response-role", "the role is always assistant"),
    **_rule(Literal["raw_logprobs"], "logprobs-mode", "logprobs are always those of raw_logprobs"),
    **_rule(Literal["linear"], "expert-placement-strategy", "use --eplb-config.placement-file for another placement"),
    **_rule(Literal["default"], "eplb-config.policy", "Moray has one planner"),
    **_rule(Literal["auto"], "tool-strict-level", "set `strict` in each tool"),
    **_rule(Literal["auto"], "anthropic-disabled-thinking-effort", "set the effort in each request"),
    **_rule(Literal["auto"], "worker-cls", "Moray lacks plugins"),
    **_rule(Literal["none"], "fingerprint-mode", "Moray lacks system fingerprints"),
    **_rule(Literal["none"], "per-request-spec-decode-metrics", "drafts are counted for each engine, in /metrics"),
    **_rule(list[Literal["*"]], "allowed-methods allowed-headers", "an allowed origin may use any method and header"),
    **_rule(Literal[0] | Annotated[int, Field(ge=10)], "sse-keep-alive-interval", "the interval is always 10 seconds"),
}

LOGGING = {
    **_rule(On, "disable-log-requests", NO_PROMPTS),
    **_rule(Off, "enable-log-requests enable-log-outputs enable-log-deltas", NO_PROMPTS),
    **_rule(Off, "enable-logging-iteration-details jit-monitor-verbose", "use --profiler-config"),
    **_rule(On, "enable-request-id-headers", "every response has an X-Request-Id"),
    **_rule(bool, "aggregate-engine-logging log-error-stack"),
    **_rule(NonNegativeInt, "max-log-len"),
    **_rule(On, "logging-config.configure-logging", "use --log-level"),
    **_rule(None, "logging-config.pylogging-config-file log-config-file", "use --log-level and --logging-config"),
    **_rule(bool, "profiler-config.ignore-frontend profiler-config.torch-profiler-dump-cuda-time-total"),
}

# Moray gives their meaning in another way.
_ON_RAY = "start one server, on a Ray cluster that holds all the nodes, with --ray-address"
ELSEWHERE = {
    **_rule(Literal[1], "nnodes", _ON_RAY),
    **_rule(Literal[0], "node-rank", _ON_RAY),
    **_rule(Off, """
        headless data-parallel-hybrid-lb data-parallel-external-lb data-parallel-multi-port-external-lb""", _ON_RAY),
    **_rule(None, """
        data-parallel-size-local data-parallel-start-rank data-parallel-rank
        headless-client-handshake-address""", _ON_RAY),
    **_rule(None, "device-ids", "set CUDA_VISIBLE_DEVICES"),
    **_rule(None, "hf-token", "set HF_TOKEN"),
    **_rule(None, "num-gpu-blocks-override", "use --kv-cache-memory-bytes"),
    **_rule(None, "max-num-active-seqs", "use --max-num-seqs"),
    **_rule(None, "max-num-queued-reqs max-num-queued-tokens", "use --max-queued-requests, for the queue alone"),
    **_rule(None, "quantization-config.*", "use --quantization and --moe-activations"),
    **_rule(None, "tokenizer tokenizer-revision hf-config-path", "all files are read from the model's folder"),
    **_rule(None, "rope-scaling.* rope-theta", "use --hf-overrides"),
    **_rule(None, "override-generation-config.*", "set it in each request, or in the model's generation_config.json"),
    **_rule(None, "masked-token-ids", "use logit_bias in each request"),
    **_rule(None, "reasoning-effort-map.*", "set the effort in each request"),
    **_rule(None, "reasoning-config.*", "the markers of reasoning follow from --reasoning-parser"),
    **_rule(Off, "return-tokens-as-token-ids enable-force-include-usage", "set it in each request"),
    **_rule(Off, "trust-request-chat-template", "use --chat-template"),
    **_rule(None, "h11-max-incomplete-event-size h11-max-header-count max-tokenize-tokens", "this limit is fixed"),
    **_rule(Off, "disable-fastapi-docs", "/openapi.json is always served, and no page of docs is"),
    **_rule(Off, "disable-sliding-window", "attention windows always follow config.json"),
    **_rule(Off, "attention-config.use-non-causal", "attention is always causal"),
    **_rule(Off, "calculate-kv-scales", "the KV cache's scales come from the checkpoint, or are 1"),
    **_rule(None, "kv-cache-dtype-skip-layers", "--kv-cache-dtype holds for all layers"),
}  # fmt: skip

LACKING = {
    **_lacks(
        "this option of speculative decoding",
        switches="speculative-config.parallel-drafting",
        others="""
            speculative-config.quantization speculative-config.speculative-token-tree
            speculative-config.synthetic-acceptance-rates eplb-config.draft-num-redundant-experts""",
    ),
    **_lacks("pipeline parallelism", sizes="pipeline-parallel-size"),
    **_lacks("context parallelism", sizes="decode-context-parallel-size prefill-context-parallel-size"),
    **_lacks("LoRA", switches="enable-lora", others="lora-modules default-mm-loras.*"),
    **_lacks(
        "images, audio and embeddings as input",
        switches="enable-prompt-embeds enable-mm-embeds mm-encoder-only trust-request-mm-kwargs",
        amounts="limit-mm-per-prompt.*",
        others="""
            allowed-local-media-path allowed-media-domains mm-tensor-refs-config.* ec-transfer-config.*
            ec-events-config.*""",
    ),
    **_lacks("embeddings and scoring", others="pooler-config.*"),
    **_lacks(
        "offloading",
        amounts="cpu-offload-gb offload-group-size kv-offloading-size",
        others="attention-config.hisparse-config",
    ),
    **_lacks(
        "disaggregation and KV events",
        switches="tokens-only enable-scale-out",
        others="kv-transfer-config.* kv-events-config.*",
    ),
    **_lacks(
        "sleep mode and weight updates",
        switches="enable-sleep-mode checkpoint-prepare-on-startup",
        others="weight-transfer-config.*",
    ),
    **_lacks("plugins", others="""
        logits-processors logits-processor-pattern io-processor-plugin reasoning-parser-plugin tool-parser-plugin
        structured-outputs-config.reasoning-parser-plugin middleware scheduler-cls worker-extension-cls
        model-class-overrides.* additional-config.*"""),
    **_lacks("hosted tools", others="tool-server"),
    **_lacks(
        "TLS; end it at a proxy",
        switches="enable-ssl-refresh",
        amounts="ssl-cert-reqs",
        others="ssl-keyfile ssl-certfile ssl-ca-certs ssl-ciphers",
    ),
    **_lacks("other ways in than HTTP at the root of a TCP port", switches="grpc", others="grpc-port uds root-path"),
    **_lacks("cross-origin requests with cookies", switches="allow-credentials"),
    **_lacks(
        "these kinds of trace and profile",
        switches="enable-layerwise-nvtx-tracing ray-workers-use-nsight",
        others="""
            collect-detailed-traces profiler-config.delay-iterations profiler-config.max-iterations
            profiler-config.wait-iterations profiler-config.warmup-iterations profiler-config.active-iterations""",
    ),
    **_lacks(
        "these metrics",
        switches="""
            cudagraph-metrics enable-mfu-metrics enable-per-request-metrics enable-server-load-tracking""",
        others="show-hidden-metrics-for-version custom-histogram-buckets.*",
    ),
    **_lacks(
        "this option of structured output",
        switches="""
            structured-outputs-config.disable-any-whitespace structured-outputs-config.disable-additional-properties
            structured-outputs-config.enable-in-reasoning""",
        others="structured-outputs-config.*",
    ),
    **_lacks(
        "this feature",
        switches="""
            enable-return-routed-experts return-sampling-mask enable-trace-replay kv-sharing-fast-prefill
            enable-tokenizer-info-endpoint enable-offline-docs""",
        others="aux-output-config.* watermark-config.* diffusion-config.* fingerprint-value",
    ),
}  # fmt: skip

RULES = TUNING | ALREADY_SO | LOGGING | ELSEWHERE | LACKING


def find_rule(path: str) -> tuple[str, Rule] | None:
    """The rule for a dotted name, and the flag that it is about."""
    parts = path.split(".")
    name = ".".join(parts[:2])
    if name in RULES:
        return name, RULES[name]
    rule = RULES.get(f"{parts[0]}.*")
    return (parts[0], rule) if rule else None
