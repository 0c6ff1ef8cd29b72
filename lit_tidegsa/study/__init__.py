"""Studies: planning matched arms, running them over seeds, and comparing them."""
