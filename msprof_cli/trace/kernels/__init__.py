"""What a kernel is: the meaning of its name, the flaws that slow it, and the FLOPs and bytes that it needs."""
