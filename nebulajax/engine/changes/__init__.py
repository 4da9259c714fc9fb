"""Changes to an engine that is serving: new weights, adapters, and sleep."""
