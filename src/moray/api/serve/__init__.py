"""The ingress and the controller as a Ray Serve application."""
