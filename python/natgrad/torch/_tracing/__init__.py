"""Records the forward passes that lead to a loss, and replays them."""
