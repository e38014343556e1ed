"""From result folders to tables, plots and pages."""
