"""``compile_diffusion``: the denoising transformers of a diffusers pipeline, as one engine on each rank."""
