"""What torch_npu's profiler and msprof write: databases, kernel tables and trace_view.json."""
