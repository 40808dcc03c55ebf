"""The benchmark harness. Measuring returns plain data, and rendering never measures."""
