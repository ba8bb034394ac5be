"""A simulated amdgpu kernel driver, on which AMD's unmodified HIP and ROCr run.

It is a preloaded library. kfd.cpp takes the system calls, and is the place to start reading.
"""
