"""Takes the scan's Triton launches as far as machine code for an H100, which needs no GPU.

The interpreter must be off.
"""

if __name__ == "__main__":
    import torch
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    from retina_lib.scan import operator

    target = GPUTarget("cuda", 90, 32)
    backend = make_backend(target)

    def compile_only(kernel, *args, grid, warmup, **options):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialised, _ = bind(*args, **options)
        _, signature, constants, hints = kernel._pack_args(
            backend, options, bound, specialised, options
        )
        binary = triton.compile(ASTSource(kernel, signature, constants, hints), target, options)
        # Shared memory would mean that a thread no longer keeps its channel to itself.
        assert binary.asm["cubin"] and binary.metadata.shared == 0
        print("compiled", kernel.__name__)

    JITFunction.run = compile_only
    operator.KERNELS["cpu"] = operator.KERNELS["cuda"]
    x, delta, bc = (
        torch.zeros(2, 49, *shape).bfloat16() for shape in [(1, 96), (4, 96), (4, 2, 16)]
    )
    A, skip = torch.zeros(4, 96, 16, requires_grad=True), torch.zeros(4, 96)
    operator.scan(x, delta, A, bc, skip, skip, width=7).sum().backward()
