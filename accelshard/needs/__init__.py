"""What a test needs: the value, its spellings, what tags imply, and the one resolver."""
