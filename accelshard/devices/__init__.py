"""What accelerators a host has, and how to show a process only some of them."""
