"""Drafters that were trained for one target model, and come in files of their own."""
