"""Looking at runs, finished or not. Nothing here imports torch."""
