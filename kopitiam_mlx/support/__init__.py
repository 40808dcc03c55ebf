"""What every part may use: the machine, memory, threads, files and text."""
