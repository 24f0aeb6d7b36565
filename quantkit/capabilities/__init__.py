"""capability_matrix.yaml: its schema, its loader, and the questions that it answers."""
