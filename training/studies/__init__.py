"""The studies that test the paper's claims, and write docs/results.md."""
