import torch

from tests.moe.standins import everyone, provide, require, slot_rows, weighted_sum
from tests.moe.standins.signatures import bound

real = bound("pplx_kernels")


class AllToAll:
    @classmethod
    @real
    def intranode(cls, *, group_name, **shape):
        assert torch._C._distributed_c10d._resolve_process_group(group_name).size() == shape["world_size"]
        return cls("intranode", **shape)

    @classmethod
    @real
    def internode(cls, **shape):
        import nvshmem.core

        assert nvshmem.core.started
        return cls("internode", **shape)

    def __init__(
        self, kind, max_num_tokens, num_experts, experts_per_token, rank, world_size, dp_size, hidden_dim,
        hidden_dim_bytes, hidden_dim_scale_bytes,
    ):  # fmt: skip
        assert world_size // dp_size > 1 and dp_size == 1 and num_experts % world_size == 0
        assert hidden_dim_bytes % 16 == hidden_dim_scale_bytes % 16 == 0 and hidden_dim_scale_bytes <= hidden_dim_bytes
        assert hidden_dim % 8 == 0, "its combine sums eight values at a time"
        self.kind, self.rank, self.experts, self.top_k = kind, rank, num_experts, experts_per_token
        self.batch, self.most = (num_experts // world_size, max_num_tokens * world_size), max_num_tokens
        self.hidden, self.row_bytes, self.scales = hidden_dim, hidden_dim_bytes, hidden_dim_scale_bytes // 4

    @real
    def dispatch(
        self, out_expert_num_tokens, out_expert_x, out_expert_x_scale, dp_x, dp_x_scale, indices, bound_m,
        do_send=True, do_recv=True,
    ):  # fmt: skip
        require(indices, torch.uint32, len(dp_x), self.top_k), require(bound_m, torch.uint32, 1)
        require(dp_x, dp_x.dtype, len(dp_x), self.hidden), require(out_expert_x, dp_x.dtype, *self.batch, self.hidden)
        require(out_expert_num_tokens, torch.int32, self.batch[0])
        assert dp_x[0].nbytes == self.row_bytes and len(dp_x) <= self.most
        assert (dp_x_scale is None) == (out_expert_x_scale is None) == (self.scales == 0)
        pairs = [(dp_x, out_expert_x)]
        if self.scales:
            require(dp_x_scale, torch.float32, len(dp_x), self.scales)
            require(out_expert_x_scale, torch.float32, *self.batch, self.scales)
            pairs.append((dp_x_scale, out_expert_x_scale))
        if do_send:
            ids = indices[: int(bound_m.long())].long()
            assert (ids < self.experts).all(), "it would write out of bounds"
            self.sent = everyone((ids, *(source for source, _ in pairs)))
        if do_recv:
            self.rows = slot_rows([one[0] for one in self.sent], self.rank, self.batch[0])
            for slot, used in enumerate(self.rows):
                out_expert_num_tokens[slot] = len(used)
                for row, (sender, token, _) in enumerate(used):
                    for (_, target), source in zip(pairs, self.sent[sender][1:], strict=True):
                        target[slot, row] = source[token]

    @real
    def combine(self, out_tokens, indices, weights, expert_y, bound_m, do_send=True, do_recv=True):
        require(expert_y, torch.bfloat16, *self.batch, self.hidden), require(weights, torch.float32, *indices.shape)
        require(out_tokens, torch.bfloat16, len(indices), self.hidden)
        if do_send:
            self.sums = weighted_sum(expert_y, self.rows, weights)[: int(bound_m.long())]
        if do_recv:
            out_tokens[: len(self.sums)] = self.sums


def install():
    return provide("pplx_kernels", AllToAll=AllToAll)
