"""Intervals, tables, figures and pages."""
