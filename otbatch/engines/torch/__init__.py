"""The accelerated engine in plain torch operations: any cost, on any device."""
