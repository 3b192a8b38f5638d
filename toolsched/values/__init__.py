"""Text, JSON forms, masking and references. Nothing here does I/O."""
