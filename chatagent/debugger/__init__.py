"""Tracing, breakpoints and recorded test cases for any graph."""
