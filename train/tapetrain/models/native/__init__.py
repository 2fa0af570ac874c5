"""Kernels in C for the CPU, and the Keras layers that run on them while a job trains."""
