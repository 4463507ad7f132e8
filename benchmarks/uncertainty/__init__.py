"""Error bars and the tuned penalty, measured."""
