"""The parameters of the functions that the adapters call, as the real packages declare them.

`python -m tests.moe.standins.signatures LIBRARY BUILD FOLDER` records those of the package unpacked in FOLDER.
"""

import ast
import functools
import inspect
import json
import sys
from pathlib import Path

RECORD = Path(__file__).with_suffix(".json")
BUFFER = "__init__ get_dispatch_config get_combine_config get_dispatch_layout dispatch combine "
BUFFER += "get_low_latency_rdma_size_hint clean_low_latency_buffer low_latency_dispatch low_latency_combine"
FUNCTIONS = {
    "deep_ep": {"buffer.py": BUFFER, "buffers/legacy.py": BUFFER},
    "nvshmem": {"core/init_fini.py": "get_unique_id init", "core/interop/torch.py": "tensor get_peer_tensor"},
    "pplx_kernels": {"all_to_all.py": "intranode internode dispatch combine"},
    "flashinfer": {
        "fused_moe/core.py": "cutlass_fused_moe trtllm_fp4_block_scale_routed_moe get_w2_permute_indices_with_cache",
        "fused_moe/prepare.py": "interleave_moe_weights_for_sm90_mixed_gemm interleave_moe_scales_for_sm90_mixed_gemm",
        "gemm/kernels/grouped_gemm_masked_wrapper.py": "grouped_gemm_nt_masked",
        "quantization/fp4_quantization.py": "scaled_fp4_grouped_quantize",
        "activation.py": "silu_and_mul_scaled_nvfp4_experts_quantize",
    },
}


def read(library, package):
    """From source, since most of these cannot be imported without a GPU. Defaults are recorded as `...`."""
    found = {}
    for file, names in FUNCTIONS[library].items():
        body = ast.parse((package / file).read_text()).body if (package / file).exists() else []
        for node in (inner for top in body for inner in (top.body if isinstance(top, ast.ClassDef) else [top])):
            if isinstance(node, ast.FunctionDef) and node.name in names.split():
                for argument in ast.walk(node.args):
                    if isinstance(argument, ast.arg):
                        argument.annotation = None
                node.args.defaults = [ast.Constant(...) for _ in node.args.defaults]
                node.args.kw_defaults = [default and ast.Constant(...) for default in node.args.kw_defaults]
                found[node.name] = ast.unparse(node.args)
    return found


@functools.cache
def recorded(library):
    return json.loads(RECORD.read_text())[library]


def bound(library, *builds):
    """Makes a stand-in refuse any call that one of these builds would, and show the first one's signature."""

    def decorate(function):
        texts = [recorded(library)[build][function.__name__] for build in builds or recorded(library)]
        signatures = [inspect.signature(eval(f"lambda {text}: None")) for text in texts]

        @functools.wraps(function)
        def call(*arguments, **keywords):
            first, *others = (signature.bind(*arguments, **keywords).arguments for signature in signatures)
            assert all(other.keys() == first.keys() for other in others), "the builds read this call differently"
            return function(
                **{name: value for name, value in first.items() if name != "kwargs"}, **first.get("kwargs", {})
            )

        call.__signature__ = signatures[0]
        return call

    return decorate


if __name__ == "__main__":
    library, build, folder = sys.argv[1:]
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    record.setdefault(library, {})[build] = read(library, Path(folder) / library)
    RECORD.write_text(json.dumps(record, indent=1) + "\n")
