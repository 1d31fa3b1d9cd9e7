"""Measures and checks steps. `import graphpdl` runs this file, so it imports nothing."""
