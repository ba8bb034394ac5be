"""The right result for each kind of fault that ortrocm has had, as a user would meet it."""
