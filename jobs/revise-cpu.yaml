# SmolVLM on a few hundred explanations, on a laptop. Only the connector learns, from stored vision features.
epochs: 3
batch_size: 8
micro_batch_size: 2  # Examples of like length go together, so small parts waste little on padding.
learning_rate: 1.0e-4
train_vision: false
feature_cache: true
