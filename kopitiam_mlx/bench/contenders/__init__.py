"""What can be timed: our backends and their peers."""
