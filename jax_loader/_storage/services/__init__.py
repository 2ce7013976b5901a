"""What is asked of an fsspec file system, and how S3, Google Cloud Storage and the Hugging Face Hub differ."""
