"""INT4 as GPTQ and AWQ store it, in plain Python integers. `test_int4.py` holds these against those libraries."""

import torch


def words(rows, order=range(8)):
    """Each eight of a row as an int32, from its lowest nibble up."""
    packed = [[sum(row[at + i] << 4 * place for place, i in enumerate(order)) for at in range(0, len(row), 8)]
              for row in rows.tolist()]  # fmt: skip
    return torch.tensor(packed).int()


def as_gptq(codes, scales, zeros, group, *, version=1):
    """From `[rows, cols]` codes, and `[rows, groups]` scales and zero points."""
    return {
        "qweight": words(codes).T.contiguous(),
        "qzeros": words(zeros.T - 1 if version == 1 else zeros.T),
        "scales": scales.T.contiguous().half(),
        "g_idx": (torch.arange(codes.shape[1]) // group).int(),
    }


def as_awq(codes, scales, zeros, group):
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scales.T.contiguous().half()}


def round_to_nearest(weight, group, symmetric):
    """Codes, scales that float16 holds, zero points, and the weight that they stand for."""
    blocks = weight.float().split(group, 1)
    low, high = (torch.stack([bound(block, 1) for block in blocks], 1) for bound in (torch.amin, torch.amax))
    scales = ((2 * torch.maximum(-low, high) if symmetric else high - low) / 15).half().float()
    zeros = torch.full_like(scales, 8) if symmetric else (-low / scales).round().clamp(0, 15)
    of_column = torch.arange(weight.shape[1]) // group
    codes = (weight / scales[:, of_column] + zeros[:, of_column]).round().clamp(0, 15)
    return codes.long(), scales, zeros.long(), (codes - zeros[:, of_column]) * scales[:, of_column]
