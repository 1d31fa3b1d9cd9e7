import torch

import graphpdl as gp


def test_autocast_changes_no_bit_of_an_op(device):
    def noise(*shape):
        return torch.randn(shape, device=device).bfloat16()

    x, caches = noise(3, 256), noise(2, 3, 16, 1, 64)
    weight, router = gp.Weight.quantize(noise(192, 256)), noise(4, 256)
    experts = gp.Weight.quantize(noise(4, 256, 256)), gp.Weight.quantize(noise(4, 256, 128))
    positions = torch.tensor([3, 7, 11], device=device)
    tables = torch.arange(3, device=device)[:, None]

    def results():
        attended = gp.ops.attention(x, *caches, positions, tables)
        return gp.ops.linear(x, weight), attended, gp.ops.moe(x, router, *experts, top_k=2)

    expected = results()
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(results(), expected, rtol=0, atol=0)
