"""What PyTorch's Flight Recorder dumps: each rank's latest communication calls."""
