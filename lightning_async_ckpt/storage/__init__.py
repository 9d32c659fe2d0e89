"""S3, local paths and any other fsspec filesystem, behind one small interface."""
