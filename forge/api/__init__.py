"""The public functions. Each imports what it needs, so that `import forge` is instant."""
