"""Case files: capturing, saving, loading and converting."""
