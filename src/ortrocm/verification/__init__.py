"""Compares a GPU's answers with the CPU's, and finds the node at which they part."""
