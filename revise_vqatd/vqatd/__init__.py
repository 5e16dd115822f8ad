"""VQA-TD: a chain of reasoning steps, each drawn as a latent by diffusion and then written out."""
