"""Renders Markdown as terminal lines. The output is only text, and keeps every letter and digit."""
