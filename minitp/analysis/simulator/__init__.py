"""Play a recording on a described machine, and predict ops and models with that."""
