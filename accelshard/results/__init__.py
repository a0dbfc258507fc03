"""What becomes of a test's outcome: the journal, the verdict, history and estimates."""
