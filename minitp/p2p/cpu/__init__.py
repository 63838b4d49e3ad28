"""The executor for CPU ranks: shared memory between processes, and a copier thread beside the compute thread."""
