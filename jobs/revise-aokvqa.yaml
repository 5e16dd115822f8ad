# The ReVisE paper's fine-tuning on A-OKVQA (Section 4.1 and Appendix B). It gives no batch size, so that is our default.
# Annotate with --length-penalty -1, as the paper does for this data set.
paper: true
epochs: 6
learning_rate: 1.0e-5
train_vision: true
fraction: 0.05
activation_checkpointing: true
zero_stage: 2
