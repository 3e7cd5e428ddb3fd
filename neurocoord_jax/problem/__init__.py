"""The problem: graphs, formations, leaders, plants, and scenarios that draw instances from them."""
