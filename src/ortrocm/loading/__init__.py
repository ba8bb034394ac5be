"""Who owns a loaded model, and when it is unloaded or loaded again."""
