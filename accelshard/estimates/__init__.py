"""What earlier runs say of a test. It changes only when and where the test runs."""
