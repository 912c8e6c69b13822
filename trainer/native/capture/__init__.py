"""Records a module's forward pass as operations, or says why that cannot be trusted."""
