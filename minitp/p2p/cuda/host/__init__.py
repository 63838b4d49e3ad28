"""Run the kernels' own source on the CPU, under ThreadSanitizer."""
