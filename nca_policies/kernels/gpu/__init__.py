"""The Growing NCA rollout as Triton kernels: one forward and one backward launch per step, and one for the weights.

It equals repeated `Physics.step` for the same fire masks and noise, under `GrowingPhysics` or a fixed alive mask. It
has no data-dependent shapes, no device synchronization and no atomic sums, so it is deterministic and a CUDA graph
can capture it. Importing these modules requires Triton.
"""
