"""What is particular to the small model."""
