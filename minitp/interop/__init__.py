"""minitp beside the rest of PyTorch: a model of your own, torch.compile and transformers."""
