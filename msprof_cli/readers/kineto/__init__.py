"""What PyTorch's profiler writes on NVIDIA and AMD GPUs, and on CPUs."""
