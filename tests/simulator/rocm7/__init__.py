"""AMD's real ROCm 7 libraries, from Debian's packages, over the simulated kernel driver.

MIGraphX really parses, compiles, saves, loads and allocates, but no GPU kernel runs. Answers come
from a twin of each program, which MIGraphX compiles for its own CPU target.
"""
