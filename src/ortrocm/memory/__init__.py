"""Within this process: session and process limits, the allocator, and out-of-memory errors."""
