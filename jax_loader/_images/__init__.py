"""What is known about image files: their headers, the limit on their size, and decoding with Pillow."""
