"""The way from a checked call to a kernel, and back for its gradients."""
