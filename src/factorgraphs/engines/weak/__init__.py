"""Message passing with weak marginals: a mixture of normals travels as one normal of the same moments."""
