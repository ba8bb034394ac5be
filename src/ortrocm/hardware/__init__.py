"""Which GPUs are there, and how much of their memory is free?"""
