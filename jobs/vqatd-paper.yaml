# Section 5.1, for GPUs; it needs --validation. The paper gives 583M parameters, 26 layers and 18 heads, and the
# widths are chosen to match. It has no autoencoder, so the first stage is ours.
design:
  text: google/flan-t5-base
  slots: 8
  slot_width: 64
  patch: 2
  layers: 26
  heads: 18
  width: 792
  prediction: epsilon
  schedule: linear
  signal: 1
  joint: 0.5
  solver_steps: 50
  guidance: 1
  temperature: 1
stages:
  - part: autoencoder
    epochs: 20
    batch_size: 32
    micro_batch_size: 32
    learning_rate: 2.0e-4
  - &denoiser
    part: denoiser
    image_size: 256
    steps: 250000
    batch_size: 4096
    micro_batch_size: 128
    learning_rate: 2.0e-4
    warmup: 0.02  # 5,000 steps
    decay: plateau
    round_steps: 1000
    weight_decay: 0.03
    betas: [0.9, 0.9]
  - <<: *denoiser
    image_size: 512
    steps: 200000
    batch_size: 1024
    warmup: 0.025
