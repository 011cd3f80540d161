"""Every layer and function beside plain PyTorch, at sizes and with options drawn from a seed."""
