import os
from types import SimpleNamespace

import torch

from moray.quant.quantise import quantise
from moray.quant.tensor import Format
from tests.moe.standins import blackwell_layout, everyone, garbage, provide, require, slot_rows, weighted_sum
from tests.moe.standins.signatures import bound

WITH_NVFP4, WITHOUT_NVFP4 = "sgl-deep-ep 0.1.2", "tokenspeed-deepep 1.2.1.post20251110"
E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16


def install(*builds):
    """Calls must fit all these builds."""
    real = bound("deep_ep", *builds)
    config = SimpleNamespace(get_nvl_buffer_size_hint=lambda row, ranks: 128 * row)
    config.get_rdma_buffer_size_hint = lambda row, ranks: 256 * row

    class Buffer:
        num_sms, unreceived = 20, False

        @real
        def __init__(
            self, group, num_nvl_bytes, num_rdma_bytes, low_latency_mode, num_qps_per_rank, explicitly_destroy
        ):
            assert num_nvl_bytes % 128 == num_rdma_bytes % 128 == 0 and explicitly_destroy
            self.rank, self.ranks, self.low_latency, self.queues = (
                group.rank(),
                group.size(),
                low_latency_mode,
                num_qps_per_rank,
            )
            self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
            self.depth, self.dirty, self.calls = int(os.environ.get("NVSHMEM_QP_DEPTH", "1024")), False, []

        @staticmethod
        @real
        def get_dispatch_config(num_ranks):
            return config

        @staticmethod
        @real
        def get_combine_config(num_ranks):
            return config

        @staticmethod
        @real
        def get_low_latency_rdma_size_hint(num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts):
            return 8 * num_max_dispatch_tokens_per_rank * hidden * num_experts

        @real
        def get_dispatch_layout(self, topk_idx, num_experts):
            require(topk_idx, torch.int64, *topk_idx.shape)
            assert len(topk_idx) and topk_idx.min() >= -1 and topk_idx.max() < num_experts
            return "ranks", None, num_experts, "in rank", None

        @real
        def dispatch(self, x, topk_idx, topk_weights, num_tokens_per_expert, num_worst_tokens, async_finish, **layout):
            assert tuple(layout.values()) == ("ranks", None, "in rank") and self.num_nvl_bytes
            parts, slots = x if isinstance(x, tuple) else (x,), num_tokens_per_expert // self.ranks
            tokens, hidden = parts[0].shape
            assert hidden % 256 == 0
            require(parts[0], E4M3 if len(parts) > 1 else BF16, len(topk_idx), hidden)
            require(topk_weights, torch.float32, *topk_idx.shape)
            if len(parts) > 1:
                require(parts[1], torch.float32, tokens, hidden // 128)
            sent = everyone((topk_idx, topk_weights, *(part.view(torch.uint8) for part in parts)))
            ids, weights, *rows = (torch.cat(column) for column in zip(*sent, strict=True))
            here = ids // slots == self.rank
            taken = here.any(1).nonzero()[:, 0]
            spare = num_worst_tokens - len(taken) if num_worst_tokens else 0
            pad = lambda rows, value: torch.nn.functional.pad(rows[taken], (0, 0, 0, spare), value=value)  # noqa: E731
            got = tuple(pad(row, 255).view(part.dtype) for row, part in zip(rows, parts, strict=True))
            first = sum(len(one[0]) for one in sent[: self.rank])
            handle = taken, len(taken) + spare, len(ids), slice(first, first + tokens)
            self.dirty, self.calls = self.ranks > 8, [*self.calls, "high throughput"]
            local, shares = pad(torch.where(here, ids % slots, -1), -1), pad(weights * here, torch.nan)
            (*got, local, shares), event = _until_event([*got, local, shares], async_finish)
            return tuple(got) if len(got) > 1 else got[0], local, shares, [], handle, event

        @real
        def combine(self, x, handle, async_finish):
            taken, rows, total, mine = handle
            require(x, BF16, rows, x.shape[1])
            assert x.shape[1] % 256 == 0
            sums = torch.zeros(total, x.shape[1]).index_add_(0, taken, x[: len(taken)].float())
            torch.distributed.all_reduce(sums)
            (out,), event = _until_event([sums[mine].to(BF16)], async_finish)
            return out, None, event

        @real
        def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank, hidden, num_experts):
            self.dirty, self.calls = False, [*self.calls, "clean"]

        def _send(self, results):
            assert not self.unreceived, "a send clears the signals of the call before it"
            self.unreceived, (early, hook) = True, _until_hook(results)
            return early, lambda: (hook(), setattr(self, "unreceived", False))

        @real
        def low_latency_dispatch(
            self, x, topk_idx, num_max_dispatch_tokens_per_rank, num_experts, use_fp8, return_recv_hook,
            use_nvfp4=False, x_global_scale=None,
        ):  # fmt: skip
            most, (tokens, hidden), slots = num_max_dispatch_tokens_per_rank, x.shape, num_experts // self.ranks
            assert self.low_latency and not self.dirty and return_recv_hook and not (use_fp8 and use_nvfp4)
            assert hidden in (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192) and topk_idx.shape[1] <= 11
            assert tokens <= most <= 1024 and self.ranks * most % 4 == 0 and self.depth >= 2 * (most + 1)
            assert not use_fp8 or self.ranks * most % 128 == 0, "the kernel would write scales out of bounds"
            assert self.num_rdma_bytes >= 8 * most * hidden * num_experts and self.queues >= slots
            require(x, BF16, len(topk_idx), hidden), require(topk_idx, torch.int64, *topk_idx.shape)
            self.calls = [*self.calls, "low latency"]
            if use_nvfp4:
                require(x_global_scale, torch.float32)
                parts = quantise(x, Format.NVFP4, 1 / x_global_scale).parts[:2]
            else:
                parts = quantise(x, Format.FP8_GROUP if use_fp8 else Format.PLAIN).parts
            sent = everyone((topk_idx, *parts))
            rows = slot_rows([one[0] for one in sent], self.rank, slots)
            filled = [garbage(slots, self.ranks * most, part.shape[1], dtype=part.dtype) for part in parts]
            for slot, used in enumerate(rows):
                for row, (sender, token, _) in enumerate(used):
                    for target, source in zip(filled, sent[sender][1:], strict=True):
                        target[slot, row] = source[token]
            if use_fp8:
                filled[1] = filled[1].mT.contiguous().mT
            filled = [*(blackwell_layout(*filled) if use_nvfp4 else filled), torch.tensor(list(map(len, rows))).int()]
            (*got, counts), hook = self._send(filled)
            return tuple(got) if len(got) > 1 else got[0], counts, (rows, most, hidden, topk_idx), None, hook

        @real
        def low_latency_combine(self, x, topk_idx, topk_weights, handle, return_recv_hook):
            rows, most, hidden, sent_ids = handle
            (
                require(x, BF16, len(rows), self.ranks * most, hidden),
                require(topk_weights, torch.float32, *topk_idx.shape),
            )
            assert torch.equal(topk_idx, sent_ids)
            (out,), hook = self._send([weighted_sum(x, rows, topk_weights)])
            if not return_recv_hook:
                hook()
            return out, None, hook if return_recv_hook else None

    return provide("deep_ep", Buffer=Buffer, topk_idx_t=torch.int64)


def _until_event(results, asynchronous):
    if not asynchronous:
        return results, None
    early, wait = _until_hook(results)
    return early, SimpleNamespace(current_stream_wait=wait)


def _until_hook(results):
    """Tensors with the results' strides, which hold them only once the hook has been called."""
    early = [torch.zeros_like(result) for result in results]
    return early, lambda: [target.copy_(result) for target, result in zip(early, results, strict=True)]
