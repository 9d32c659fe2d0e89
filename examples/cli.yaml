seed_everything: 0
trainer:
  max_epochs: 3
  plugins:
    - class_path: lightning_async_ckpt.AsyncS3CheckpointIO
      init_args:
        url: s3://my-bucket/cli
        bandwidth: 500MB
  callbacks:
    - class_path: lightning_async_ckpt.ContinuousCheckpoint
      init_args:
        upload_interval: 120
        keep: 3
