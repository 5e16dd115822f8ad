# VQA-TD on a few thousand solutions, on a laptop: Flan-T5-small, DETR at 256 px, and a denoiser of four blocks.
stages:
  - part: autoencoder
    epochs: 4
    batch_size: 16
  - part: denoiser
    epochs: 24
    batch_size: 48
    micro_batch_size: 48
    learning_rate: 2.0e-3
    round_steps: 700
