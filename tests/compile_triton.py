"""Compiles what the launchers ask for to machine code for an H100, with no GPU, and prints a line for each."""

import torch
import triton
from triton.backends.compiler import GPUTarget

from fedsketch.kernels import RotatedHash
from fedsketch.kernels.fused import Geometry, gpu

TYPES = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int64: "*i64"}


def compile_only(kernel, grid, *args, **constants):
    values = dict(zip(kernel.arg_names, args, strict=False))
    # As at a launch, None and 1 become constants.
    constants |= {name: x for name, x in values.items() if x is None or (isinstance(x, int) and x == 1)}
    types = {name: TYPES[x.dtype] if isinstance(x, torch.Tensor) else "i32" for name, x in values.items()}
    signature = {name: "constexpr" if name in constants else types[name] for name in kernel.arg_names}
    code = triton.compile(triton.compiler.ASTSource(kernel, signature, constants), target=GPUTarget("cuda", 90, 32)).asm
    assert code["cubin"]
    print(kernel.__name__, "tensor-cores" if "mma" in code["ptx"] else "plain")


if __name__ == "__main__":
    gpu._launch = compile_only
    hash, x = RotatedHash(96, 20, 1, 2**63 + 5), torch.ones(2, 64, 96)
    gpu.outer_products(x.bfloat16(), hash, x)
    gpu.outer_products(x, RotatedHash(96, 1, 1, 0), x[..., :1])
    for folding in (hash, None):
        gpu.window_products(
            x.mT.contiguous(), folding, torch.ones(2, 5, 66), Geometry((3,), (1,), (1,), (0,), (64,), 1)
        )
        gpu.scatter_rows(torch.ones(2, 64).long(), folding, x, 20)
    gpu.affine_gradients(x, x, *torch.ones(2, 2, 64, 1))
    gpu.affine_gradients(x.mT, x.mT, *torch.ones(2, 2, 1, 64))
    gpu.add_scaled(torch.ones(96), x[0], torch.ones(64))
