"""A model's bytes and files, their digest, and its outline."""
