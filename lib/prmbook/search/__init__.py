"""Tree search: the request API (`context`), the MCTS loop (`core`), its `parts`, and the `methods` built from them."""
