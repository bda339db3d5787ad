import pytest
import torch

from moray.kernels.dense.matmul import invariant_matmul, matmul
from moray.kernels.pointwise import sigmoid, silu


@pytest.fixture(autouse=True)
def seeded_and_with_the_threads_put_back():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("multiply", [matmul, invariant_matmul])
@pytest.mark.parametrize("rows", [0, 1, 5, 49])
def test_the_product(multiply, rows):
    x, weight = torch.randn(rows, 50), torch.randn(50, 288).T
    y = multiply(x, weight)
    assert y.is_contiguous()
    torch.testing.assert_close(y, (x.double() @ weight.double().T).float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(7, 50), (130, 2880), (513, 256)])
@torch.inference_mode()
def test_a_row_has_the_same_bits_in_any_batch_at_any_address_and_on_any_threads(dtype, shape):
    x, weight = torch.randn(40, shape[1]).to(dtype), torch.randn(shape).to(dtype)
    expected = invariant_matmul(x, weight)
    shifted = weight.new_empty(weight.numel() + 1)[1:].view(shape).copy_(weight)
    for threads, rows in ((1, 1), (1, 17), (3, 4), (3, 40), (16, 33)):
        torch.set_num_threads(threads)
        chosen = torch.randperm(40)[:rows]
        assert torch.equal(invariant_matmul(x[chosen], shifted), expected[chosen])
        assert torch.get_num_threads() == threads


@pytest.mark.parametrize(("ours", "theirs"), [(sigmoid, torch.sigmoid), (silu, torch.nn.functional.silu)])
def test_an_activation_has_the_same_bits_anywhere_in_a_tensor(ours, theirs):
    x = torch.cat([torch.tensor([-200, 0, 200]), torch.randn(3000) * 4])
    torch.testing.assert_close(ours(x), theirs(x))
    assert torch.equal(torch.cat([ours(part) for part in x.split(7)]), ours(x))
