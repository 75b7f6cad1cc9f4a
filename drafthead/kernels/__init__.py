"""C++ kernels for the CPU. Each has a PyTorch fallback in its caller, which runs on all other devices."""
