"""Environments and their records. Nothing here imports torch."""
