"""Controllers: the contract, the laws, the networks and the kernel estimator."""
