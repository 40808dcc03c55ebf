"""What `inspect`, `verify` and `doctor` find, as plain data."""
