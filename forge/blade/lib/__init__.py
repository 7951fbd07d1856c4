"""A run's records: Quill writes them, and segments hold them."""
