"""What every layer needs: errors, safe files, settings and the compiler. Internal."""
