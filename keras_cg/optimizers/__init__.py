"""One step of each method, and all the state that lasts between steps."""
