"""The ingress's side of the ranks: it sends them requests, and moves those when a rank is lost."""
