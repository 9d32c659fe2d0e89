"""S3 and compatible stores, through botocore and plain threads."""
