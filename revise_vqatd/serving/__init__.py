"""Both kinds of model on Ray Serve: one deployment for each model, behind one ingress."""
