from volery.kernels.checks import KernelShape

# hidden, intermediate, heads, KV heads, head size, q and k norms, vocabulary, block size
PUBLISHED = {
    "SmolLM2-135M": KernelShape(576, 1536, 9, 3, 64, False, 49152, 16),
    "Qwen2.5-0.5B": KernelShape(896, 4864, 14, 2, 64, False, 151936, 16),
    "Qwen3-0.6B": KernelShape(1024, 3072, 16, 8, 128, True, 151936, 16),
    "Llama-3.1-8B": KernelShape(4096, 14336, 32, 8, 128, False, 128256, 16),
    "Gemma-3-4B": KernelShape(2560, 10240, 8, 4, 256, True, 262208, 16),
    "MiniLM": KernelShape(384, 1536, 12, 12, 32, False, 30522, 16, two_way=True),
    "ModernBERT-large": KernelShape(1024, 2624, 16, 16, 64, False, 50368, 16, two_way=True),
    "Qwen3-0.6B, two-way": KernelShape(1024, 3072, 16, 8, 128, True, 151936, 16, two_way=True),
}
AWKWARD = {
    "nothing aligned": KernelShape(36, 50, 7, 1, 8, True, 301, 4),
    "no groups": KernelShape(100, 1100, 2, 2, 80, False, 2500, 32),
    "a large group": KernelShape(64, 64, 20, 1, 32, True, 64, 256),
    "two-way, nothing aligned": KernelShape(36, 50, 4, 2, 40, False, 301, 4, two_way=True),
}
