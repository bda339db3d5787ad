"""The MoE layer: routing, transports and experts."""
