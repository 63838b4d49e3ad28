"""Find what can go wrong in any interleaving of a recording."""
