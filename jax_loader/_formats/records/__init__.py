"""TFRecord and ArrayRecord shards, and the `tf.Example`s in them."""
