"""Speed and numerical comparisons. They run from a checkout, and are not part of the package."""
