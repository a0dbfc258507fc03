"""What any part of accelshard may use: errors, records, files, /proc and child processes."""
