"""The values that travel between the ingress, the controller and the ranks."""
