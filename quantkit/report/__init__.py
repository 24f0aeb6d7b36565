"""Float against int8."""
