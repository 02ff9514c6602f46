"""The network of model format 1, which gives every box one shape. It is kept so that saved models still run."""
