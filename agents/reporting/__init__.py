"""Intervals, figures and pages."""
