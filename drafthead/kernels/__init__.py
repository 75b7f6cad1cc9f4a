"""C++ kernels for the CPU. Each has a PyTorch twin in its caller, which runs everywhere else."""
