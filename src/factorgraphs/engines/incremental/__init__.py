"""A Bayes tree that is edited in place (iSAM2; Kaess and others, 2012)."""
