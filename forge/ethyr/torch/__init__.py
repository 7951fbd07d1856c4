"""Tools that work on a population's `[P, D]` tensor: P members, D weights each."""
