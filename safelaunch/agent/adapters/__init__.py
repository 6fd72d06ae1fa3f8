"""One adapter for each framework. `boot.ADAPTERS` says which import brings in which."""
