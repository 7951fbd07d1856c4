"""Learning tools that know nothing of any environment."""
