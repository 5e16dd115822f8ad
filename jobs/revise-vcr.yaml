# The ReVisE paper's fine-tuning on VCR (Section 4.1 and Appendix B). It gives no batch size, so that is our default.
paper: true
epochs: 6
learning_rate: 1.0e-5
train_vision: true
fraction: 0.05
activation_checkpointing: true
zero_stage: 2
