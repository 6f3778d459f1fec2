"""Compiles the Triton kernels for an H100, which needs no GPU. The interpreter must be off."""

if __name__ == "__main__":
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from retina_lib.scan.gpu import _walk, _walk_back

    types = dict.fromkeys(["X", "DELTA", "GY", "GX", "GDELTA"], "*bf16") | {"ORDER": "*i32"}
    types |= dict.fromkeys(["L", "K", "KX", "E"], "i32")
    for kernel, own in [(_walk, {"STATES": False}), (_walk, {"STATES": True}), (_walk_back, {})]:
        constants = {"N": 16, "SOFTPLUS": True, "PF": True} | own
        signature = {
            n: "constexpr" if n in constants else types.get(n, "*fp32") for n in kernel.arg_names
        }
        aligned = {
            (i,): [["tt.divisibility", 16]] for i, t in enumerate(signature.values()) if "*" in t
        }
        source = ASTSource(kernel, signature, constants, aligned)
        binary = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 1})
        # Shared memory would mean that a thread no longer keeps its channel to itself.
        assert binary.asm["cubin"] and binary.metadata.shared == 0
        print("compiled", kernel.__name__)
