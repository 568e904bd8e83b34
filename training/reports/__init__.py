"""Results as tables, frames, animations, charts and pages."""
