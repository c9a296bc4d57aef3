"""Which job runs when, and the loop that makes it so."""
