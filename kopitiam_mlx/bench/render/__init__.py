"""A report as text, tables and plots. Nothing here measures."""
