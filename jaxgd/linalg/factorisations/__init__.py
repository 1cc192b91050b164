"""The factorisations, and the refinement of their answers."""
