"""Checks on AMD's real ROCm 7 libraries, over the simulated kernel driver: `nox -s rocm7`."""
