"""Serves many input shapes with few programs, where a proof says that the answers stay the same."""
