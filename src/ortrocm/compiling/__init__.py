"""MIGraphX's compiled programs: the cache on disk, its keys and locks, and those kept in memory."""
